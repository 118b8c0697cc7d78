"""A real Prometheus scrapes a loaded worker, and runs every query of the dashboard and rules."""

import json
import math
import re
import shutil
from itertools import count

import httpx
import promql_parser
import pytest
import yaml
from kafka_rig import Rig, until

from memetag.local.process import LOOPBACK, Process, claim_port, listening
from memetag.models.bundles.registry import Registry

from ..stream.stand_in.pipeline import bundle

GRAFANAS_VARIABLES = {"$__rate_interval": "5m", "$worker": ".*"}


@pytest.fixture(scope="module")
def dashboard(deploy):
    return json.loads((deploy / "grafana/dashboards/memetag.json").read_text())


@pytest.fixture(scope="module")
def targets(dashboard):
    """The query and the legend of each line on the dashboard."""
    return [
        (re.sub(r"\$\w+", lambda name: GRAFANAS_VARIABLES[name[0]], t["expr"]), t["legendFormat"])
        for panel in dashboard["panels"]
        for t in panel.get("targets", [])
    ]


@pytest.fixture(scope="module")
def api(stack, stand_in, prometheus, deploy, tmp_path_factory):
    """Prometheus, with the shipped configuration but for where and how often it scrapes."""
    folder = tmp_path_factory.mktemp("prometheus")
    with Rig(stack, environment=stand_in) as rig:
        worker = rig.worker(registry=registry_with_a_shadow(folder))
        config = yaml.safe_load((deploy / "prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
        (job,) = config["scrape_configs"]
        del job["dns_sd_configs"]
        job["static_configs"] = [{"targets": [f"{LOOPBACK}:{worker.port}"]}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        shutil.copy(deploy / "prometheus/alerts.yml", folder)
        port = claim_port()
        flags = [
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={LOOPBACK}:{port}",
        ]
        server = Process("Prometheus", [prometheus, *flags], folder / "log")
        try:
            with httpx.Client(base_url=f"http://{LOOPBACK}:{port}", trust_env=False) as client:
                server.wait_until(lambda: listening(port) and client.get("/-/ready").is_success, 99)
                api = Api(client)
                load(rig, worker.ready(), api)
                yield api
        finally:
            server.stop(grace=0)


class Api:
    def __init__(self, client):
        self._client = client

    def get(self, path, **parameters):
        answer = self._client.get(f"/api/v1/{path}", params=parameters, timeout=60).json()
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def query(self, query):
        return self.get("query", query=query)["result"]


def registry_with_a_shadow(folder):
    registry, names = Registry(folder / "registry"), []
    for name, score in (("current", ""), ("candidate", "0.7")):
        bundle(score, name=name).save(folder / name)
        names.append(registry.add(folder / name))
    registry.promote(names[0], replacing=None)
    registry.set_shadow(names[1])
    return registry.root


def load(rig, worker, api):
    """Every kind of post, until Prometheus has seen each late series rise."""
    until(lambda: worker.metric("memetag_shadow_model_info"))
    rig.feedback(sha256="0" * 64, decision="block")
    rounds = count()

    def seen():
        n = next(rounds)
        for words in (f"harm {n}", f"kind {n}", f"kind {n}", f"gated harm {n}", f"corrupt {n}"):
            rig.judge(words.encode())
        late = ("shadow_score_count", "score_count", "dead_letters_total", "gate_samples_total")
        return all(api.query(f"sum(rate(memetag_{name}[5m])) > 0") for name in late)

    until(seen)
    until(lambda: api.query("memetag_consumer_lag"))  # which is measured only once a second


def nodes(query):
    found = []
    promql_parser.walk(promql_parser.parse(query), pre_visit=found.append)
    return found


def unknown_to(api, query):
    """What a query names that no series has: a metric, a label or a label's value."""
    unknown, labels = [], set()
    for node in nodes(query):
        if not isinstance(node, promql_parser.VectorSelector) or node.name == "ALERTS":
            continue
        series = [each["metric"] for each in api.query(node.name)]
        labels.update(*series)
        unknown += [] if series else [node.name]
        for matcher in node.matchers.matchers:
            # Even a value that is excluded must exist, or a typo would exclude nothing.
            for value in matcher.value.split("|"):
                if not any(re.fullmatch(value, s.get(matcher.name, "\n")) for s in series):
                    unknown.append(f"{matcher.name}={value}")
    for node in nodes(query):
        if isinstance(node, promql_parser.AggregateExpr) and node.modifier:
            unknown += [label for label in node.modifier.labels if label not in labels]
    return unknown


def test_a_typo_in_a_query_would_be_caught(api):
    query = 'sum by (decison) (rate(memetag_verdicts_total{decision=~"allow|eror"}[1m])) / nothing'
    assert sorted(unknown_to(api, query)) == ["decision=eror", "decison", "nothing"]


def test_every_line_of_the_dashboard_has_data_and_its_legend(api, targets):
    for query, legend in targets:
        assert unknown_to(api, query) == [], query
        lines = api.query(query)
        assert any(math.isfinite(float(line["value"][1])) for line in lines), query
        for label in re.findall(r"{{(\w+)}}", legend):
            assert all(label in line["metric"] for line in lines), query


def test_the_dashboard_tells_the_truth_about_this_worker(api, dashboard, targets):
    titles = [panel["title"] for panel in dashboard["panels"] for _ in panel.get("targets", [])]
    first = {title: query for title, (query, _) in reversed([*zip(titles, targets, strict=True)])}

    def value(title, **labels):
        (line,) = [s for s in api.query(first[title]) if labels.items() <= s["metric"].items()]
        return float(line["value"][1])

    assert (value("Workers"), value("Bank"), value("Block-rate guard")) == (1, 1, 0)
    assert value("Shadow disagreement", result="stricter") > 0
    assert value("Shadow disagreement", result="laxer") == 0
    assert 0.1 < value("Score drift by model: mean", score="harmful") < 0.9


def test_every_rule_runs_on_series_that_exist(api):
    def evaluated():
        rules = [rule for group in api.get("rules")["groups"] for rule in group["rules"]]
        return all(rule["health"] != "unknown" for rule in rules) and rules

    for rule in until(evaluated):
        assert rule["health"] == "ok", rule
        assert unknown_to(api, rule["query"]) == [], rule["name"]
        assert rule["state"] != "firing", rule["name"]


def test_grafana_is_pointed_at_the_dashboard_and_its_source(api, deploy, dashboard):
    def provisioned(file):
        return yaml.safe_load((deploy / "grafana/provisioning" / file).read_text())

    grafana = yaml.safe_load((deploy / "compose.yaml").read_text())["services"]["grafana"]
    (provider,) = provisioned("dashboards/memetag.yml")["providers"]
    assert f"./grafana/dashboards:{provider['options']['path']}:ro" in grafana["volumes"]
    (source,) = provisioned("datasources/prometheus.yml")["datasources"]
    picker, workers = dashboard["templating"]["list"]
    assert picker["query"] == source["type"]
    selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", workers["query"]).groups()
    assert label in api.query(selector)[0]["metric"]
