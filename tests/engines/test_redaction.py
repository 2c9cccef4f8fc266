from hypothesis import given
from hypothesis import strategies as st

from engines import redaction
from engines.errors import ContextOverflow, Fault, Outage
from engines.rpc.wire import Failure

CRASH = "ggml-cuda.cu:97: CUDA error: an illegal memory access was encountered, in my diary"


def test_only_the_signs_of_trouble_are_kept():
    assert redaction.redacted("It died", CRASH) == "It died (CUDA error, illegal memory access)."
    assert redaction.signs("torch.OutOfMemoryError: tried 2 GiB") == ["out of memory"]
    assert redaction.signs("KeyError: 'my diary'") == ["KeyError"]


@given(st.text(), st.text())
def test_text_around_a_sign_changes_nothing(before, after):
    assert redaction.signs(f"{before} GGML_ASSERT {after}") == ["GGML_ASSERT"]


def test_an_engines_error_is_whole_only_for_its_client_also_across_the_wire():
    errors = {
        Fault("It answered: my diary", 500): "The engine answered 500.",
        Fault(CRASH): "The engine failed a request (CUDA error, illegal memory access).",
        ContextOverflow("Too long: my diary"): "The engine refused a request.",
        Outage("The connection broke."): "The connection broke.",
    }
    for error, logged in errors.items():
        received = Failure.of(error).as_error()
        assert (str(received), received.for_log) == (str(error), logged)


def test_it_can_be_turned_off_to_debug_an_engine(monkeypatch):
    monkeypatch.setenv("GEARSHIFT_REDACT", "off")
    assert Fault(CRASH).for_log == f"The engine failed a request: {CRASH}"
