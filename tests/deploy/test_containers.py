"""Compose and Kubernetes, as their own tools render them, against what memetag really takes."""

import json
import math
import re

import kubernetes_validate
import pytest
import typer
import yaml

from memetag.cli.main import application
from memetag.local.programs import KAFKA_VERSION
from memetag.models.budget import HEAVY_MEMORY
from memetag.models.runtime import processes
from memetag.models.settings import ENV_PREFIX
from memetag.stream.settings import WorkerSettings
from memetag.stream.worker import _CLOSING_SECONDS


@pytest.fixture(scope="module")
def stages(deploy):
    """Each of the Dockerfile's stages, with those that it builds on."""
    found = {}
    for stage in (deploy / "Dockerfile").read_text().split("\nFROM ")[1:]:
        parent, _, name = stage.split()[:3]
        found[name] = found.get(parent, "") + stage
    return found


def settings_of(variables):
    """Fails on a variable that memetag would ignore, or a value that it would refuse."""
    ours = {k.removeprefix(ENV_PREFIX).lower(): v for k, v in variables.items() if ENV_PREFIX in k}
    return WorkerSettings(**ours)


def variables_of(stage):
    return dict(re.findall(rf"({ENV_PREFIX}\w+)=(\S+)", stage))


def parse(arguments):
    """Fails on a command or a flag that memetag lacks."""
    command, rest = typer.main.get_command(application(arguments)), list(arguments)
    while hasattr(command, "commands"):
        command = command.commands[rest.pop(0)]
    command.make_context("memetag", rest)


def test_the_checks_here_can_fail():
    with pytest.raises(ValueError, match="brokrs"):
        settings_of({"MEMETAG_BROKRS": "kafka:9092"})
    with pytest.raises(Exception, match="No such option"):
        parse(["topics", "create", "--partitons", "3"])


@pytest.mark.parametrize(("image", "device"), [("cpu", "cpu"), ("train", "cpu"), ("cuda", "cuda")])
def test_an_image_runs_a_worker_offline_and_not_as_root(stages, image, device):
    stage = stages[image]
    assert ("--requirement /opt/install/all.txt" in stage) == (image != "cpu")
    assert re.findall(r"^USER (\d+)", stage, re.MULTILINE)[-1] != "0"
    assert "HF_HUB_OFFLINE=1" in stage
    settings = settings_of(variables_of(stage))
    assert (settings.device, settings.metrics_host) == (device, "0.0.0.0")
    assert re.search(rf"^COPY --from=weights .* {settings.cache_dir}$", stage, re.MULTILINE)
    assert f"EXPOSE {settings.metrics_port}" in stage


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]])
def test_compose(compose, deploy, stages, files):
    flags = [f"--file={deploy / file}" for file in files]
    services = json.loads(compose(*flags, "--profile=cli", "config", "--format=json"))["services"]
    ours = {name: s for name, s in services.items() if s["image"].startswith("memetag:")}
    built = [s["image"] for s in ours.values() if "build" in s]
    assert sorted(built) == sorted({s["image"] for s in ours.values()})
    for service in ours.values():
        target = service["image"].removeprefix("memetag:")
        assert service.get("build", {"target": target})["target"] == target
        settings = settings_of(variables_of(stages[target]) | service["environment"])
        parse(service["command"] or ["worker"])
        listeners = services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
        assert f"://{settings.brokers}" in listeners
    assert services["kafka"]["image"] == f"apache/kafka:{KAFKA_VERSION}"

    for service in services.values():
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}
        for volume in service.get("volumes", []):
            assert volume["type"] != "bind" or (deploy / volume["source"]).exists()

    worker = services["worker"]
    settings = settings_of(worker["environment"])
    assert settings.log_format == "json" and settings.use_bank
    assert ("devices" in str(worker["deploy"])) == (worker["image"] == "memetag:cuda")
    assert str(settings.registry) in [volume["target"] for volume in worker["volumes"]]
    minutes, seconds = re.fullmatch(r"(?:(\d+)m)?(\d+)s", worker["stop_grace_period"]).groups(0)
    assert 60 * int(minutes) + int(seconds) > settings.drain_timeout + _CLOSING_SECONDS
    (job,) = yaml.safe_load((deploy / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    (lookup,) = job["dns_sd_configs"]
    assert (lookup["names"], lookup["port"]) == (["worker"], settings.metrics_port)


@pytest.mark.parametrize(("overlay", "device"), [("base", "cpu"), ("cpu", "cpu"), ("gpu", "cuda")])
def test_kubernetes(kubectl, deploy, stages, overlay, device):
    rendered = yaml.safe_load_all(kubectl("kustomize", deploy / "kubernetes" / overlay))
    objects = {(each["kind"], each["metadata"]["name"]): each for each in rendered}
    scaled = objects.pop(("ScaledObject", "memetag-worker"), None)
    for each in objects.values():
        kubernetes_validate.validate(each, "1.34", strict=True)

    template = objects["Deployment", "memetag-worker"]["spec"]["template"]
    pod = template["spec"]
    (worker,) = pod["containers"]
    parse(worker["args"])
    variables = objects["ConfigMap", worker["envFrom"][0]["configMapRef"]["name"]]["data"]
    settings = settings_of(variables_of(stages[device]) | variables)
    assert settings.log_format == "json" and settings.use_bank
    assert worker["image"] == f"memetag:{device}"
    limits = worker["resources"]["limits"]
    assert ("nvidia.com/gpu" in limits) == (device == "cuda")
    needed = math.ceil((int(limits["cpu"]) - 1) / processes._CORES[device])  # beside the worker
    memory = int(limits["memory"].removesuffix("Gi")) * 2**30
    assert memory >= HEAVY_MEMORY + needed * processes._BYTES[device]
    assert pod["terminationGracePeriodSeconds"] > settings.drain_timeout + _CLOSING_SECONDS
    assert f"USER {pod['securityContext']['runAsUser']}:" in stages[device]
    assert str(settings.registry) in [mount["mountPath"] for mount in worker["volumeMounts"]]

    ports = {port["name"]: port["containerPort"] for port in worker["ports"]}
    probes = {"startupProbe": "/healthz", "livenessProbe": "/healthz", "readinessProbe": "/readyz"}
    for probe, path in probes.items():
        request = worker[probe]["httpGet"]
        assert (request["path"], ports[request["port"]]) == (path, settings.metrics_port)

    monitor = yaml.safe_load(kubectl("kustomize", deploy / "kubernetes/monitoring"))["spec"]
    labels = template["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    assert labels[monitor["jobLabel"]] == "memetag"
    assert monitor["podMetricsEndpoints"][0]["port"] in ports

    assert (scaled is None) == (overlay == "base")
    if scaled:
        assert ("Deployment", scaled["spec"]["scaleTargetRef"]["name"]) in objects
        trigger = scaled["spec"]["triggers"][0]["metadata"]
        assert all(isinstance(value, str) for value in trigger.values())
        read = {k: variables[name] for k, name in trigger.items() if k.endswith("FromEnv")}
        assert read == {
            "bootstrapServersFromEnv": settings.brokers,
            "consumerGroupFromEnv": settings.group,
            "topicFromEnv": settings.posts_topic,
        }
        assert trigger["offsetResetPolicy"] == settings.start
