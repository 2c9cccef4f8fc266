import json
import math
import re
import runpy
import time
from string import Template

import pytest

from tests.support.gateway import eventually
from tests.support.prometheus import promtool, scraping
from tests.support.tools import ROOT
from tests.support.two_gears import two_gears, users

DASHBOARD = ROOT / "deploy/grafana/dashboards/gearshift.json"
ADMIN, SCRAPER = "admin-key-0123456789", "scraper-key-0123456789"


def test_the_committed_dashboard_is_what_its_script_writes():
    render = runpy.run_path(ROOT / "deploy/grafana/dashboard.py")["render"]
    assert DASHBOARD.read_text() == render(), "run `python deploy/grafana/dashboard.py`"


@pytest.mark.full
def test_every_query_finds_data_in_a_prometheus_that_scraped_a_real_run(serve, tmp_path):
    keys = [{"key": ADMIN, "name": "ops", "admin": True, "tokens": "1M/day"}, SCRAPER]
    gateway = serve(two_gears(tmp_path, server={"api_keys": keys}), key=ADMIN)
    gateway.wait_until_ready()
    dashboard = json.loads(DASHBOARD.read_text())
    queries = [t["expr"] for panel in dashboard["panels"] for t in panel.get("targets", [])]
    assert len(queries) > 30

    with scraping(tmp_path, gateway, SCRAPER) as ask:
        began = time.time()

        def numbers(query, model="m", node="local", key="ops"):
            chosen = {"model": model, "node": node, "key": key}
            query = Template(query).substitute(chosen, __rate_interval="1m", __range="5m")
            data = ask("query_range", query=query, start=began, end=time.time(), step=1)
            values = [float(value) for series in data["result"] for _, value in series["values"]]
            return [value for value in values if math.isfinite(value)]

        gateway.chat().raise_for_status()
        with users(gateway, 16):
            eventually(lambda: any(numbers('gearshift_output_tokens_total{variant="batch"}')))
        gateway.chat("[die:batch@3]").raise_for_status()

        eventually(lambda: any(numbers("increase(gearshift_failovers_total[1m])")))
        assert [query for query in queries if not numbers(query)] == []
        assert [query for query in queries if not numbers(query, ".*", ".*", ".*")] == []
        assert [query for query in queries if numbers(query, "other", "other", "other")] == []
        assert any(numbers("increase(gearshift_switches_total[1m])"))

        # This series does not exist until it has counted its one request.
        assert gateway.chat(temperature=9).status_code == 400
        late = 'increase(gearshift_requests_total{outcome="invalid_request"}[1m])'
        eventually(lambda: any(numbers(late)))

        offered = {}
        for variable in dashboard["templating"]["list"]:
            if match := re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]):
                offered[variable["name"]] = ask(f"label/{match[2]}/values", **{"match[]": match[1]})
        assert offered == {"model": ["m"], "node": ["local"], "key": ["key2", "ops"]}

        [group] = ask("rules")["groups"]
        assert {rule["health"] for rule in group["rules"]} == {"ok"}
        # One crash may leave an alert pending for a moment, but must wake nobody.
        assert [rule["name"] for rule in group["rules"] if rule["state"] == "firing"] == []

    assert promtool("check", "metrics", stdin=gateway.http.get("/metrics").text) == ""
