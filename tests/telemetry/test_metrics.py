import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from engines.messages import EngineMetrics
from gateway.runtime.events import Changed, FailedOver, Served, Shifted
from gateway.runtime.status import KeyStatus, QuotaStatus
from gateway.scheduling.types import Reason, State, Why
from gateway.telemetry.metrics import Metrics
from tests.support.statuses import GIB, device, model, status, two_nodes, variant
from tests.support.tools import ROOT

SOLO = {"model": "m", "variant": "solo", "engine": "llamacpp"}
FASTEST = Reason(Why.FASTEST, "free text")


def scrape(snapshot, *events):
    """A function from a metric's name and some labels to the values of the matching series."""
    metrics = Metrics()
    for event in events:
        metrics.count(event)
    families = text_string_to_metric_families("".join(metrics.scrape(snapshot)))
    samples = [sample for family in families for sample in family.samples]
    series = [(sample.name, *sample.labels.items()) for sample in samples]
    assert len(series) == len(set(series)), "Prometheus refuses a series that appears twice"
    return lambda name, **labels: [
        s.value
        for s in samples
        if s.name == f"gearshift_{name}" and labels.items() <= s.labels.items()
    ]


def test_an_answer_is_counted_and_timed():
    times = {"wait_seconds": 1, "first_token_seconds": 2, "total_seconds": 7}
    tokens = {"prompt_tokens": 30, "cached_tokens": 10, "output_tokens": 101}
    answer = Served(
        id="r", **SOLO, reason=FASTEST, outcome="ok", predicted_seconds=4, **times, **tokens
    )
    values = scrape(status(model(variant())), answer)

    assert values("requests_total", **SOLO, outcome="ok") == [1]
    assert values("routing_decisions_total", **SOLO, reason="fastest") == [1]
    assert [values(f"{name}_total") for name in tokens] == [[30], [10], [101]]
    assert values("queue_wait_seconds_sum") == [1]
    assert values("time_to_first_token_seconds_sum") == [2]
    assert values("time_between_tokens_seconds_sum") == [0.05]
    assert values("request_duration_seconds_sum") == [7]
    assert (values("predicted_seconds_total"), values("actual_seconds_total")) == ([4], [6])
    assert values("prediction_ratio_sum") == [1.5]


def test_a_cancelled_answer_says_nothing_of_speed_or_predictions():
    cancelled = Served(
        id="r",
        **SOLO,
        outcome="cancelled",
        output_tokens=5,
        first_token_seconds=1,
        total_seconds=2,
        predicted_seconds=60,
    )
    values = scrape(status(model(variant())), cancelled)

    assert values("output_tokens_total") == [5]
    assert values("request_duration_seconds_count") == values("prediction_ratio_count") == [0]


def test_a_request_that_timed_out_in_the_queue_counts_its_wait():
    values = scrape(
        status(model(variant())),
        Served(id="r", model="m", outcome="queue_timeout", wait_seconds=300, total_seconds=300),
    )
    assert values("requests_total", outcome="queue_timeout") == [1]
    assert sum(values("queue_wait_seconds_sum")) == 300


def test_the_life_of_an_engine_is_counted():
    def change(what, why=Why.DEMAND, seconds=None):
        return Changed(**SOLO, what=what, reason=Reason(why, ""), seconds=seconds)

    values = scrape(
        status(model(variant())),
        change("starting"),
        change("started", seconds=40),
        change("slept", Why.EVICTED),
        change("waking"),
        change("woke", seconds=2),
        Shifted(model="m", source="batch", target="solo", reason=FASTEST),
        FailedOver(id="r", **SOLO, continued=True, cause="cut"),
        change("died", Why.FAULT),
        change("stopped", Why.IDLE),
    )

    assert values("starts_total") == [2]
    assert values("start_duration_seconds_sum", kind="start") == [40]
    assert values("start_duration_seconds_sum", kind="wake") == [2]
    assert values("stops_total", reason="idle") == values("stops_total", reason="evicted") == [1]
    assert values("evictions_total") == values("engine_failures_total") == [1]
    assert values("switches_total", variant="solo") == [1]
    assert values("failovers_total", kind="continued") == [1]


def test_every_series_that_an_alert_needs_is_there_before_anything_happens():
    values = scrape(status(model(variant())))
    rules = (ROOT / "deploy/prometheus/alerts.yml").read_text()
    names = set(re.findall(r"gearshift_(\w+)", rules))

    assert len(names) > 5
    assert [name for name in names if not values(name)] == []
    assert values("requests_total", outcome="queue_full") == [0]


def test_replicas_are_told_apart_by_number_and_node():
    values = scrape(two_nodes())

    assert values("running_requests", replica="0", node="local") == [3]
    assert values("running_requests", replica="1", node="east") == [2]
    assert values("variant_memory_bytes", device="east/gpu0", node="east") == [6 * GIB]
    assert values("device_memory_others_bytes", device="east/gpu0", node="east") == [2 * GIB]


def test_a_variant_and_its_successor_share_their_series():
    old = variant(state=State.DRAINING, running=2, signals=EngineMetrics(2, 0, 0.75))
    new = variant(running=1, signals=EngineMetrics(1, 0, 0.5))
    values = scrape(status(model(old, new)))

    assert values("running_requests") == values("engine_running_requests") == [3]
    assert values("engine_kv_usage_ratio") == [0.75]
    assert values("variant_state", state="draining") == [1]


@pytest.mark.parametrize(("state", "spilled"), [(State.READY, GIB), (State.STOPPED, 0)])
def test_only_a_serving_variant_spills(state, spilled):
    values = scrape(status(model(variant(state=state, spilled_bytes=GIB))))
    assert values("variant_spilled_bytes") == [spilled]


def test_what_cannot_be_read_is_absent_rather_than_zero():
    values = scrape(status(model(variant()), devices=[device(free_bytes=None)]))
    assert values("device_memory_free_bytes") == values("engine_kv_usage_ratio") == []


def test_any_name_survives_as_a_label():
    name = 'org/"mod\\èle"\n'
    assert scrape(status(model(name=name, queued=4)))("queue_depth", model=name) == [4]


def test_the_manual_lists_every_metric():
    text = "".join(Metrics().scrape(status()))
    names = re.findall(r"^# TYPE gearshift_(?!process_)(\w+)", text, re.MULTILINE)
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert len(names) > 30
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_use_by_key_has_one_series_for_each_name():
    quota = QuotaStatus(tokens=100, period="day", used_tokens=30, renews_at=None)
    counts = {"prompt_tokens": 7, "cached_tokens": 2, "output_tokens": 5}
    name = 'the "ci" keys'
    key = KeyStatus(name=name, running=0, requests={"ok": 3}, quotas=[quota, quota], **counts)
    values = scrape(status(keys=[key]))

    assert [values(f"key_{kind}_total", key=name) for kind in counts] == [[7], [2], [5]]
    assert values("key_requests_total", outcome="ok") == [3]
    assert values("key_requests_total", outcome="insufficient_quota") == [0]
    assert (values("key_budget_tokens"), values("key_budget_used_tokens")) == ([200], [60])


def test_a_library_at_rest_costs_a_few_lines_a_model():
    idle = [model(variant(state=State.STOPPED, memory_bytes={}), name=f"m{n}") for n in range(298)]
    broken = model(variant(state=State.UNAVAILABLE, memory_bytes={}), name="broken")
    library = status(model(variant()), broken, *idle)
    assert sum(map(len, Metrics().scrape(library))) < 250_000

    values = scrape(library, Served(id="r", **SOLO | {"model": "m7"}, outcome="ok"))
    assert values("requests_total", model="m7") == [1]
    assert values("engine_failures_total") == values("engine_failures_total", model="m") == [0]
    # GearshiftModelDown needs a zero to add up.
    assert values("variant_state", model="broken", state="stopped") == [0]


def test_prometheus_sees_a_new_series_at_zero_before_it_sees_the_count():
    metrics = Metrics()

    def counts(**options):
        pattern = r"^gearshift_(?:requests_total|queue_wait_seconds_count)\S+ (\S+)"
        return list(
            map(float, re.findall(pattern, "".join(metrics.scrape(status(), **options)), re.M))
        )

    assert counts(for_prometheus=True) == []
    metrics.count(Served(id="r", **SOLO, outcome="ok"))
    assert counts() == [1, 1]
    assert counts(for_prometheus=True) == [0, 0]
    assert counts(for_prometheus=True) == [1, 1]
