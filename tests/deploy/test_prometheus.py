import pytest
import yaml

from tests.support.prometheus import DEPLOYED, promtool


def test_every_alert_has_a_case_in_which_it_fires():
    [group] = yaml.safe_load((DEPLOYED / "alerts.yml").read_text())["groups"]
    tests = yaml.safe_load((DEPLOYED / "alerts.test.yml").read_text())["tests"]
    checks = [check for test in tests for check in test["alert_rule_test"]]
    fired = {check["alertname"] for check in checks if check["exp_alerts"]}
    assert fired == {rule["alert"] for rule in group["rules"]}


@pytest.mark.full
def test_the_alerts_fire_when_they_should():
    assert "SUCCESS" in promtool("test", "rules", DEPLOYED / "alerts.test.yml")


@pytest.mark.full
def test_the_configuration_is_valid():
    assert "SUCCESS" in promtool("check", "config", "--syntax-only", DEPLOYED / "prometheus.yml")
