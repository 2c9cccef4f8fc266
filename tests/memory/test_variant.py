import sys

import pytest

from engines.base import Loaded
from engines.fit import Device, DeviceKind, NoFit
from engines.folders import state_dir
from engines.sizing import GIB, MIB
from engines.spec import Feature
from gateway.config.load import parse_config
from gateway.config.schema import specs_of
from gateway.memory.drivers import UnifiedDevice
from gateway.memory.variant import resolve
from tests.support import made_up

COMMAND = {"engine": "command", "command": [sys.executable, "{port}"]}


@pytest.fixture(scope="module")
def llamacpp(tmp_path_factory):
    weights = made_up.gguf(tmp_path_factory.mktemp("weights") / "8b.gguf", made_up.LLAMA_8B)
    return {"engine": "llamacpp", "weights": str(weights), "context": 8192}


def machine(*names):
    kinds = {name: DeviceKind.CPU if name.endswith("host") else DeviceKind.CUDA for name in names}
    return {name: Device(name, kind, 64 * GIB) for name, kind in kinds.items()}


def variant_with(variant, devices=None, **settings):
    config = parse_config({"models": {"m": {"variants": {"v": variant | settings}}}})
    return resolve(*next(specs_of(config)), devices or machine("gpu0", "gpu1", "host"))


def room(**gib):
    return {name.replace("_", "/"): int(size * GIB) for name, size in ({"host": 32} | gib).items()}


def placed(fit):
    return [device.name for device in fit.devices]


def test_the_gpu_with_most_room_is_chosen(llamacpp):
    assert placed(variant_with(llamacpp).fit(room(gpu0=12, gpu1=20))) == ["gpu1"]


def test_a_split_comes_before_a_spill(llamacpp):
    fit = variant_with(llamacpp).fit(room(gpu0=3.5, gpu1=4))
    assert (placed(fit), fit.spilled_bytes) == (["gpu0", "gpu1"], 0)


def test_a_chosen_device_is_kept_even_if_weights_spill(llamacpp):
    resolved = variant_with(llamacpp, device="gpu0")
    fit = resolved.fit(room(gpu0=3.5, gpu1=20))
    assert (placed(fit), fit.spilled_bytes > 0) == (["gpu0"], True)
    assert resolved.fit(room(gpu1=20)) == NoFit("It runs on gpu0, which is not on offer.")


def test_an_unknown_device_is_explained(llamacpp):
    refusal = variant_with(llamacpp, device="gpu2").fit(room(gpu0=20))
    assert "no device `gpu2`; the devices are gpu0, gpu1, host" in refusal.reason
    assert refusal.no_device


def test_the_cpu_serves_unasked_only_where_there_is_no_gpu(llamacpp):
    assert isinstance(variant_with(llamacpp).fit(room(gpu0=0, gpu1=0)), NoFit)
    assert placed(variant_with(llamacpp, device="host").fit(room(gpu0=20))) == ["host"]
    assert placed(variant_with(llamacpp, machine("host")).fit(room())) == ["host"]


def test_a_node_that_joins_is_used_with_its_own_ram(llamacpp):
    devices = machine("gpu0", "host")
    resolved, local = (
        variant_with(llamacpp, devices),
        variant_with(llamacpp, devices, device="gpu0"),
    )
    devices |= machine("b/gpu0", "b/host")
    offer = room(gpu0=10, b_gpu0=20, b_host=8)
    assert set(resolved.fit(offer).footprint) == {"b/gpu0", "b/host"}
    assert placed(local.fit(offer)) == placed(resolved.fit(offer | room(b_host=0))) == ["gpu0"]
    assert variant_with(llamacpp, devices).identity == resolved.identity


def test_a_split_does_not_cross_nodes(llamacpp):
    resolved = variant_with(llamacpp, machine("gpu0", "host", "b/gpu0", "b/host"))
    assert placed(resolved.fit(room(gpu0=3.5, b_gpu0=4, b_host=32))) == ["b/gpu0"]


def test_unified_memory_is_not_counted_twice(llamacpp):
    devices = machine("host") | {"gpu0": UnifiedDevice("gpu0", DeviceKind.METAL, 11 * GIB)}
    fit = variant_with(llamacpp, devices).fit(room(gpu0=9, host=9))
    assert fit.footprint["gpu0"] < fit.footprint["host"] <= 9 * GIB
    assert isinstance(variant_with(llamacpp, devices).fit(room(gpu0=4, host=4)), NoFit)


def test_memory_replaces_the_estimate_and_settings_suit_it(llamacpp):
    resolved = variant_with(llamacpp, memory="4GiB")
    fit = resolved.fit(room(gpu0=20))
    assert (fit.footprint["gpu0"], fit.spilled_bytes > 0) == (4 * GIB, True)
    assert "4.0 GiB by its `memory` setting" in resolved.fit(room(gpu0=3.9)).reason


def test_memory_is_believed_where_the_estimate_would_refuse(llamacpp):
    fit = variant_with(llamacpp, machine("host"), memory="2GiB").fit(room(host=2))
    assert fit.footprint == {"host": 2 * GIB}


def test_a_command_holds_its_memory_on_each_device():
    fit = variant_with(COMMAND, device=["gpu0", "gpu1"], memory="6GiB").fit(room(gpu0=6, gpu1=6))
    assert (fit.footprint, fit.slots) == ({"gpu0": 6 * GIB, "gpu1": 6 * GIB}, 16)


def test_a_server_that_already_runs_takes_no_device():
    fit = variant_with({"engine": "openai", "url": "http://127.0.0.1:9/v1"}).fit({})
    assert (fit.devices, fit.footprint) == ((), {})


def test_supports_overrides_the_adapter():
    features = variant_with(COMMAND, supports={"tools": False, "continuation": True}).features
    assert features == set(Feature) - {Feature.TOOLS}


def test_a_missing_engine_is_still_sized_but_damaged_weights_are_not(llamacpp, tmp_path):
    absent = variant_with(llamacpp, executable=str(tmp_path / "no-llama-server"))
    assert "no-llama-server" in absent.unavailable
    assert placed(absent.fit(room(gpu0=20))) == ["gpu0"]
    (tmp_path / "bad.gguf").write_text("<html>")
    damaged = variant_with(llamacpp, weights=str(tmp_path / "bad.gguf"))
    assert "not a GGUF file" in damaged.unavailable
    assert damaged.fit(room(gpu0=20)) == NoFit(damaged.unavailable)


def test_a_measurement_corrects_the_estimate_and_is_remembered(llamacpp):
    resolved, offer = variant_with(llamacpp, slots=4), room(gpu0=10)
    first = resolved.fit(offer)
    held = first.footprint["gpu0"] + 2 * GIB
    resolved.correct(first, Loaded(), {"gpu0": held})
    for each in (resolved, variant_with(llamacpp, slots=4)):
        assert each.fit(room(gpu0=20)).footprint["gpu0"] == held + 128 * MIB
        assert each.fit(offer).compromises == ("cache quantised to q8_0",)
    resolved.correct(resolved.fit(room(gpu0=20)), Loaded(), {"gpu0": held})
    assert resolved.fit(room(gpu0=20)).footprint["gpu0"] == held + 128 * MIB
    assert variant_with(llamacpp).fit(offer).footprint == first.footprint


def test_an_engines_own_report_stands_in_for_the_driver(llamacpp):
    resolved, offer = variant_with(llamacpp), room(gpu0=20)
    resolved.correct(resolved.fit(offer), Loaded(buffers={"gpu0": 8 * GIB}), {})
    assert resolved.fit(offer).footprint["gpu0"] == 8.5 * GIB


def test_on_a_cpu_repacked_weights_are_not_counted_twice(llamacpp):
    resolved = variant_with(llamacpp, machine("host"))
    first = resolved.fit(room())
    estimate = first.footprint["host"]
    resolved.correct(first, Loaded(buffers={"host": estimate + 200 * MIB}), {"host": GIB})
    assert resolved.fit(room()).footprint["host"] == estimate + 200 * MIB
    doubled = {"host": estimate + 3 * GIB}
    resolved.correct(resolved.fit(room()), Loaded(buffers=doubled), doubled)
    assert resolved.fit(room()).footprint["host"] == estimate


def test_a_load_that_went_wrong_teaches_nothing(llamacpp):
    resolved, offer = variant_with(llamacpp), room(gpu0=20)
    first = resolved.fit(offer)
    resolved.correct(first, Loaded(warnings=("no usable GPU found",)), {"gpu0": MIB})
    assert resolved.fit(offer) == first


def test_a_command_without_memory_is_sized_by_its_last_load():
    resolved = variant_with(COMMAND)
    resolved.correct(resolved.fit(room(gpu0=20)), Loaded(), {"gpu0": 5 * GIB})
    assert resolved.fit(room(gpu0=20)).footprint == {"gpu0": 5 * GIB + 128 * MIB}
    assert "last took 5.1 GiB" in resolved.fit(room(gpu0=5)).reason


def test_a_command_of_unknown_size_wants_a_whole_gpu_or_half_the_ram():
    on_gpu, in_ram = variant_with(COMMAND), variant_with(COMMAND, machine("host"))
    whole = on_gpu.fit(room(gpu0=20))
    assert whole.footprint == {"gpu0": 20 * GIB}
    assert not on_gpu.fit(room(gpu0=15)).is_as_roomy_as(whole)
    assert "nothing free" in on_gpu.fit(room(gpu0=0)).reason
    assert in_ram.fit(room(host=10)).is_as_roomy_as(in_ram.fit(room(host=20)))
    assert not in_ram.fit(room(host=9)).is_as_roomy_as(in_ram.fit(room(host=20)))


def test_what_a_command_took_on_one_gpu_holds_for_another():
    resolved = variant_with(COMMAND)
    resolved.correct(resolved.fit(room(gpu0=20)), Loaded(), {"gpu0": 5 * GIB})
    assert resolved.fit(room(gpu0=1, gpu1=9)).footprint == {"gpu1": 5 * GIB + 128 * MIB}


def test_a_command_that_leaves_the_gpu_alone_claims_none_of_it_again():
    resolved = variant_with(COMMAND)
    resolved.correct(resolved.fit(room(gpu0=20)), Loaded(), {"gpu0": 0})
    assert resolved.fit(room(gpu0=0)).footprint == {"gpu0": 0}


@pytest.mark.parametrize("content", ["{", '{"version": 3, "error_bytes": {"gpu0": 9}}'])
def test_a_stored_correction_that_cannot_be_read_is_ignored(content):
    file = state_dir() / "memory" / f"{variant_with(COMMAND).identity}.json"
    file.parent.mkdir()
    file.write_text(content)
    assert variant_with(COMMAND).fit(room(gpu0=20)).offered_bytes == 20 * GIB
