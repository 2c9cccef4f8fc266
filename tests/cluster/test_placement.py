"""Where a variant goes when its devices are on several nodes."""

import sys

import pytest

from engines.fit import Device, DeviceKind, NoFit
from engines.sizing import GIB
from gateway.cluster.placement import likely_nodes, name_for
from gateway.config.load import parse_config
from gateway.config.schema import specs_of
from gateway.memory.variant import resolve
from gateway.scheduling.types import MemoryReading
from gateway.telemetry.gauges import LOCAL_NODE
from tests.support import made_up
from tests.support.gateway import one_model

HERE = {"engine": "command", "command": [sys.executable, "{port}"]}
NOT_HERE = {"engine": "command", "command": ["no-such-engine", "{port}"]}


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    folder = made_up.folder(tmp_path_factory.mktemp("8b"), made_up.LLAMA_8B, "bf16")
    return {"engine": "vllm", "weights": str(folder), "context": 2048}


def cards(**gib):
    """`a_gpu0=24` is a card on the node `a`. Every node has RAM."""
    gpus = [Device(n.replace("_", "/"), DeviceKind.CUDA, size * GIB) for n, size in gib.items()]
    nodes = dict.fromkeys(["", *(gpu.node for gpu in gpus)])
    hosts = [Device(f"{node}/host".lstrip("/"), DeviceKind.CPU, 64 * GIB) for node in nodes]
    return {device.name: device for device in gpus + hosts}


def variant_with(variant, devices, **settings):
    return resolve(*next(specs_of(parse_config(one_model(v=variant | settings)))), devices)


def placed(resolved, **taken):
    room = {name: device.total_bytes for name, device in resolved.devices.items()}
    fit = resolved.fit(room | {n.replace("_", "/"): size * GIB for n, size in taken.items()})
    return fit.reason if isinstance(fit, NoFit) else [device.name for device in fit.devices]


def test_an_engine_that_only_a_node_has_runs_there():
    resolved = variant_with(NOT_HERE, cards(gpu0=80, a_gpu0=48, b_gpu0=24))
    resolved.obstacles["a"] = "Not installed."
    resolved.place_among(["a", "b"])
    assert (resolved.unavailable, placed(resolved)) == (None, ["b/gpu0"])


def test_an_engine_that_no_node_has_is_unavailable():
    resolved = variant_with(NOT_HERE, cards(a_gpu0=24))
    resolved.obstacles["a"] = "Not installed."
    resolved.place_among(["a"])
    assert resolved.unavailable == "On a: Not installed."


def test_with_a_chosen_device_only_its_node_counts():
    resolved = variant_with(HERE, cards(a_gpu0=24), device="a/gpu0")
    resolved.obstacles["a"] = "Not installed."
    resolved.place_among(["a"])
    assert resolved.unavailable == "On a: Not installed."


def test_a_node_where_it_failed_is_passed_over_but_never_for_a_cpu():
    resolved = variant_with(HERE, cards(a_gpu0=48, b_gpu0=24), memory="8GiB")
    resolved.failed_nodes.add("a")
    assert (placed(resolved), placed(resolved, b_gpu0=4)) == (["b/gpu0"], ["a/gpu0"])


def test_a_model_spans_as_few_nodes_as_it_can_and_only_if_it_fits_on_none(vllm):
    assert placed(variant_with(vllm, cards(a_gpu0=14, b_gpu0=12, c_gpu0=14))) == [
        "a/gpu0",
        "c/gpu0",
    ]
    assert placed(variant_with(vllm, cards(a_gpu0=14, b_gpu0=14, b_gpu1=14))) == [
        "b/gpu0",
        "b/gpu1",
    ]
    merely_full = variant_with(vllm, cards(a_gpu0=24, b_gpu0=24))
    assert "needs" in placed(merely_full, a_gpu0=14, b_gpu0=14)


def test_layers_are_shared_within_a_node_and_staged_across_nodes(vllm):
    devices = cards(a_gpu0=8, a_gpu1=8, b_gpu0=8, b_gpu1=8)
    fit = variant_with(vllm, devices).fit({name: d.total_bytes for name, d in devices.items()})
    assert (fit.options["tensor_parallel"], fit.options["pipeline_parallel"]) == (2, 2)
    assert all(fit.footprint[name] > 4 * GIB for name in devices if "gpu" in name)


def test_other_engines_stay_on_one_node():
    resolved = variant_with(HERE, cards(a_gpu0=24, b_gpu0=24), device=["a/gpu0", "b/gpu0"])
    assert "list those of one node" in placed(resolved)


def test_each_copy_is_fetched_where_it_is_likely_to_run():
    devices = cards(a_gpu0=24, b_gpu0=24, c_gpu0=4)
    readings = {name: MemoryReading(d.total_bytes, d.total_bytes) for name, d in devices.items()}
    readings["a/gpu0"] = MemoryReading(24 * GIB, 2 * GIB)
    resolved = variant_with(HERE, devices, memory="8GiB")
    assert [likely_nodes(resolved, replica, readings) for replica in (0, 1)] == [{"b"}, {"a"}]


def test_a_name_can_be_typed_in_a_configuration():
    assert name_for("GPU Box/1.example", ()) == "gpu-box-1.example"
    assert name_for("///", ()) == "node"


def test_namesakes_are_numbered_and_one_that_returns_fills_its_gap():
    assert name_for("box", {"box"}) == "box-2"
    assert name_for("box", {"box", "box-3"}) == "box-2"
    assert name_for("box", {"box-2"}) == "box"


def test_no_node_passes_for_the_gateways_own_machine():
    assert name_for(LOCAL_NODE, ()) == f"{LOCAL_NODE}-2"
