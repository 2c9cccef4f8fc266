"""Writes dashboards/gearshift.json. Run it after a change: a test checks that the two agree."""

from pathlib import Path
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat
from grafana_foundation_sdk.builders import statetimeline as timeline
from grafana_foundation_sdk.builders import timeseries as graph
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model

OUTPUT = Path(__file__).with_name("dashboards") / "gearshift.json"
SOURCE = model.DataSourceRef(type_val="prometheus", uid="${source}")

MODEL, NODE, KEY = 'model=~"$model"', 'node=~"$node"', 'key=~"$key"'
VARIANT, BY_VARIANT = "{{model}} {{variant}}", "model, variant"
STATES = {
    "stopped|unavailable": ("not loaded", "transparent"),
    "asleep": ("asleep", "blue"),
    "preparing|starting|waking|draining|stopping|falling_asleep": ("changing", "yellow"),
    "ready": ("ready", "green"),
    "failed": ("failed", "red"),
}


def now(gauge, by="", where=f"{MODEL}, {NODE}"):
    return f"sum by ({by}) (gearshift_{gauge}{{{where}}})"


def rate(counter, by="", where=MODEL):
    return f"sum by ({by}) (rate(gearshift_{counter}{{{where}}}[$__rate_interval]))"


def lately(counter, by=BY_VARIANT):
    """For what is too rare to be read as a rate."""
    return f"round(sum by ({by}) (increase(gearshift_{counter}{{{MODEL}}}[5m])))"


def quantile(share, histogram, by=BY_VARIANT, where=MODEL):
    buckets = rate(f"{histogram}_bucket", f"le, {by}".rstrip(", "), where)
    return f"histogram_quantile({share}, {buckets})"


def spread(histogram, legend=VARIANT, by=BY_VARIANT):
    return {f"{legend} p{p}": quantile(p / 100, histogram, by) for p in (50, 95)}


def ask(panel, title, queries):
    for letter, (legend, query) in zip(ascii_uppercase, queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend))
    return panel.title(title).datasource(SOURCE)


def figure(title, unit, query, legend="", *, good_below=None):
    steps = [model.Threshold(color="text")]
    if good_below is not None:
        steps.append(model.Threshold(good_below, "orange"))
    return (
        ask(stat.Panel(), title, {legend or title: query})
        .span(4)
        .height(4)
        .unit(unit)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
    )


def chart(title, unit, queries, about="", *, stacked=False):
    stacking = style.StackingMode.NORMAL if stacked else style.StackingMode.NONE
    legend = common.VizLegendOptions().show_legend(True).placement(style.LegendPlacement.BOTTOM)
    return (
        ask(graph.Panel(), title, queries)
        .description(about)
        .span(8)
        .height(8)
        .unit(unit)
        .min(0)
        .fill_opacity(30 if stacked else 0)
        .stacking(common.StackingConfig().mode(stacking))
        .legend(legend.display_mode(style.LegendDisplayMode.LIST))
        .tooltip(common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI))
    )


def states():
    """Each state becomes a number in the query, and a word and a colour in the panel."""
    present = " or ".join(
        f'{code} * (gearshift_variant_state{{{MODEL}, {NODE}, state=~"{names}"}} == 1)'
        for code, names in enumerate(STATES)
    )
    query = f"max by (model, variant, replica) ({present})"
    words = {str(n): model.ValueMappingResult(*look) for n, look in enumerate(STATES.values())}
    return (
        ask(timeline.Panel(), "Variants", {VARIANT + " #{{replica}}": query})
        .span(24)
        .height(6)
        .merge_values(True)
        .mappings([model.ValueMap(words)])
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .legend(common.VizLegendOptions().show_legend(False))
    )


def at_a_glance():
    failed = rate("requests_total", where=f'{MODEL}, outcome!~"ok|cancelled"')
    yield figure("Running", "short", now("running_requests"))
    yield figure("Queued", "short", now("queue_depth", where=MODEL), good_below=1)
    yield figure("Tokens a second", "short", rate("output_tokens_total"))
    yield figure("First token, p95", "s", quantile(0.95, "time_to_first_token_seconds", by=""))
    yield figure("Failing", "percentunit", f"{failed} / {rate('requests_total')}", good_below=0.01)
    yield figure("Weights in RAM", "bytes", now("variant_spilled_bytes"), good_below=1)
    yield states()


def traffic():
    load = {
        VARIANT: now("running_requests", BY_VARIANT),
        "{{model}} queued": now("queue_depth", "model", MODEL),
    }
    yield chart("Load", "short", load, "Requests running and waiting.", stacked=True)
    output = {VARIANT: rate("output_tokens_total", BY_VARIANT)}
    yield chart("Tokens a second", "short", output, "Counted as each answer ends.", stacked=True)
    outcomes = {"{{outcome}}": rate("requests_total", "outcome") + " > 0"}
    yield chart("Requests by outcome", "reqps", outcomes, stacked=True)
    yield chart("Time to first token", "s", spread("time_to_first_token_seconds"))
    yield chart("Time between tokens", "s", spread("time_between_tokens_seconds"))
    yield chart("Queue wait", "s", spread("queue_wait_seconds", "{{model}}", "model"))


def decisions():
    reasons = {"{{variant}}: {{reason}}": rate("routing_decisions_total", "variant, reason")}
    yield chart("Routing by reason", "reqps", reasons, stacked=True)
    actual, predicted = (rate(f"{n}_seconds_total", BY_VARIANT) for n in ("actual", "predicted"))
    about = "1 is a perfect prediction. Above it, answers take longer than the scheduler expects."
    yield chart("Actual over predicted time", "none", {VARIANT: f"{actual} / {predicted}"}, about)
    cached, prompt = (rate(f"{n}_tokens_total", BY_VARIANT) for n in ("cached", "prompt"))
    yield chart("Prompt tokens found in cache", "percentunit", {VARIANT: f"{cached} / {prompt}"})
    kinds = ("switches", "starts", "evictions", "pauses", "moves")
    changes = {n: lately(f"{n}_total", "") for n in kinds}
    yield chart("Changes in 5 minutes", "short", changes)
    faults = {VARIANT + f" {n}": lately(f"{n}_total") for n in ("engine_failures", "failovers")}
    yield chart("Faults in 5 minutes", "short", faults)
    total, count = (
        now(f"start_duration_seconds_{part}", f"{BY_VARIANT}, kind", MODEL)
        for part in ("sum", "count")
    )
    means = {VARIANT + " {{kind}}": f"{total} / {count}"}
    yield chart("Time to become ready", "s", means, "The mean since the gateway started.")


def memory():
    def of_devices(part, by="device"):
        return now(f"device_memory_{part}_bytes", by, NODE)

    used = f"({of_devices('promised')} + {of_devices('others')}) / {of_devices('total')}"
    yield chart("How full", "percentunit", {"{{device}}": used}).max(1)
    parts = {"{{device}} " + part: of_devices(part) for part in ("promised", "others", "free")}
    yield chart("Device memory", "bytes", parts, "`others` is what other programs use.")
    held = {VARIANT + " on {{device}}": now("variant_memory_bytes", f"{BY_VARIANT}, device")}
    yield chart("Memory by variant", "bytes", held, stacked=True)
    kv = f"max by ({BY_VARIANT}) (gearshift_engine_kv_usage_ratio{{{MODEL}, {NODE}}})"
    yield chart("KV cache in use", "percentunit", {VARIANT: kv}, "Of the fullest replica.").max(1)
    inside = {
        VARIANT + f" {n}": now(f"engine_{n}_requests", BY_VARIANT) for n in ("running", "waiting")
    }
    yield chart("Inside the engines", "short", inside, "Their own figures, with other clients.")
    nodes = {"{{node}}": now("running_requests", "node")}
    yield chart("Load by node", "short", nodes, stacked=True)


def keys():
    """A key's use is of all models together."""

    def tokens(over):
        prompt, output = (over(f"key_{n}_tokens_total") for n in ("prompt", "output"))
        return f"{prompt} + {output}"

    def in_range(counter):
        return f"sum by (key) (increase(gearshift_{counter}{{{KEY}}}[$__range]))"

    per_second = tokens(lambda counter: rate(counter, "key", KEY))
    about = "Prompts and answers, counted as each request ends."
    yield chart("Tokens a second by key", "short", {"{{key}}": per_second}, about, stacked=True)
    requests = {"{{key}} {{outcome}}": rate("key_requests_total", "key, outcome", KEY) + " > 0"}
    yield chart("Requests by key", "reqps", requests, "Refused ones included.", stacked=True)
    used, budget = (now(f"key_budget_{n}", "key", KEY) for n in ("used_tokens", "tokens"))
    about = "Of the keys that have `tokens`, in the present period."
    yield chart("Budget used", "percentunit", {"{{key}}": f"{used} / {budget}"}, about)
    yield (
        figure("Tokens in this time range", "short", tokens(in_range), "{{key}}")
        .span(24)
        .text_mode(style.BigValueTextMode.VALUE_AND_NAME)
    )


def selector(label, metric):
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(f"label_values(gearshift_{metric}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(True, "All", "$__all"))
    )


def render():
    board = (
        dashboard.Dashboard("Gearshift")
        .uid("gearshift")
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("source").label("Source").type("prometheus"))
        .with_variable(selector("model", "queue_depth"))
        .with_variable(selector("node", "device_memory_total_bytes"))
        .with_variable(selector("key", "key_requests_total"))
    )
    for panel in at_a_glance():
        board.with_panel(panel)
    for section in (traffic, decisions, memory, keys):
        board.with_row(dashboard.Row(section.__name__.capitalize()))
        for panel in section():
            board.with_panel(panel)
    built = board.build()
    for number, panel in enumerate(built.panels, start=1):
        panel.id_val = number
    return JSONEncoder(sort_keys=True, indent=2).encode(built) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(render())
