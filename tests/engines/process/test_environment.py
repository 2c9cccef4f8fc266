import pytest

from engines.fit import Device, DeviceKind
from engines.process import device_variables, inherited_variables

ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def gpu(name, selector, kind=DeviceKind.CUDA):
    return Device(name, kind, 1, selector=selector)


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ([gpu("gpu1", "B"), gpu("gpu0", "A")], ORDER | {"CUDA_VISIBLE_DEVICES": "B,A"}),
        ([gpu("gpu0", "0", DeviceKind.ROCM)], ORDER | {"HIP_VISIBLE_DEVICES": "0"}),
        ([gpu("far/gpu0", "A")], ORDER | {"CUDA_VISIBLE_DEVICES": "A"}),
        ([gpu("gpu0", None)], ORDER),
        ([gpu("gpu0", "A"), gpu("far/gpu0", "B")], ORDER),
        (
            [gpu("host", None, DeviceKind.CPU)],
            {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""},
        ),
    ],
)
def test_an_engine_sees_only_the_devices_chosen_for_it(devices, expected):
    assert device_variables(devices) == expected


def test_secrets_stay_behind_and_settings_go_along(monkeypatch):
    private = [
        "GEARSHIFT_KEY",
        "OPENAI_API_KEY",
        "HF_TOKEN",
        "NOTIFY_SOCKET",
        "WATCHDOG_PID",
        "ODD",
    ]
    public = ["TOKENIZERS_PARALLELISM", "NCCL_DEBUG", "VLLM_ATTENTION_BACKEND"]
    for name in (*private, *public, "VLLM_NO_USAGE_STATS"):
        monkeypatch.setenv(name, "0")
    variables = inherited_variables({"ODD"})
    assert [name for name in (*private, *public) if name in variables] == public
    assert variables["VLLM_NO_USAGE_STATS"] == "1"
