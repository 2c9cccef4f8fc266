from gateway.cluster.names import name_for
from gateway.telemetry.gauges import LOCAL_NODE


def test_a_name_can_be_typed_in_a_configuration():
    assert name_for("GPU Box/1.example", ()) == "gpu-box-1.example"
    assert name_for("///", ()) == "node"


def test_namesakes_are_numbered_and_one_that_returns_fills_its_gap():
    assert name_for("box", {"box"}) == "box-2"
    assert name_for("box", {"box", "box-3"}) == "box-2"
    assert name_for("box", {"box-2"}) == "box"


def test_no_node_passes_for_the_gateways_own_machine():
    assert name_for(LOCAL_NODE, ()) == f"{LOCAL_NODE}-2"
