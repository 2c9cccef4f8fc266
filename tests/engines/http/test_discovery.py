import pytest

from engines.http.discovery import read_metrics
from engines.messages import EngineMetrics


@pytest.mark.parametrize("kv_name", ["kv_cache_usage_perc", "gpu_cache_usage_perc"])
def test_vllms_series_add_up_under_old_and_new_names(kv_name):
    page = f"""# HELP vllm:num_requests_running 99
vllm:num_requests_running{{engine="0",model_name="a}} 5"}} 2.0
vllm:num_requests_running{{engine="1"}} 1e0 1700000000
vllm:num_requests_waiting{{engine="0"}} 4.0
vllm:num_requests_waiting_by_reason{{reason="capacity"}} 4.0
vllm:{kv_name}{{engine="0"}} 0.25
vllm:{kv_name}{{engine="1"}} 0.5
"""
    assert read_metrics(page.encode()) == EngineMetrics(3, 4, 0.5)


def test_llama_server_has_no_cache_figure():
    page = b"llamacpp:requests_processing 2\r\nllamacpp:requests_deferred 1"
    assert read_metrics(page) == EngineMetrics(2, 1, None)


@pytest.mark.parametrize("value", [b"NaN", b"+Inf", b"1e999", b""])
def test_a_figure_that_is_no_number_is_no_signal(value):
    assert read_metrics(b"go_goroutines 8\nvllm:num_requests_running " + value) is None
