"""The alert rules under promtool, and their runbook."""

import re

import pytest
import yaml


@pytest.fixture(scope="module")
def alerts(deploy):
    groups = yaml.safe_load((deploy / "prometheus/alerts.yml").read_text())["groups"]
    return {rule["alert"]: rule for group in groups for rule in group["rules"]}


def test_prometheus_takes_the_configuration_and_its_rules(promtool, deploy, alerts):
    report = promtool("check", "config", deploy / "prometheus/prometheus.yml")
    assert f"{len(alerts)} rules found" in report


def test_each_alert_fires_on_its_fault_and_not_before(promtool, deploy, alerts):
    file = deploy / "prometheus/alerts.test.yml"
    promtool("test", "rules", file)
    tests = yaml.safe_load(file.read_text())["tests"]
    checks = [check for test in tests for check in test.get("alert_rule_test", [])]
    assert {check["alertname"] for check in checks if "exp_alerts" in check} == set(alerts)
    assert {check["alertname"] for check in checks if "exp_alerts" not in check} == set(alerts)


def test_each_alert_has_a_runbook_entry(deploy, alerts):
    page = (deploy.parent / "docs/monitoring.md").read_text()
    entries = dict(re.findall(r"^### (Memetag\w+)\n\n\*\*(\w+)\.\*\*", page, re.MULTILINE))
    assert entries == {name: rule["labels"]["severity"].title() for name, rule in alerts.items()}
    for name, rule in alerts.items():
        assert rule["annotations"]["runbook"] == f"docs/monitoring.md#{name.lower()}"
