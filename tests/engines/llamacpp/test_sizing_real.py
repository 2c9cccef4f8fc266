import re
import subprocess
import tempfile

import pytest

from engines.headers import read_model_info
from engines.llamacpp import sizing as llamacpp
from engines.sizing import MIB
from engines.weights import locate
from tests.support.real import llama_server, smol_gguf


def buffers_reported(fit):
    """MiB by kind, from a start with these settings."""
    options, found = fit.options, {}
    with tempfile.TemporaryDirectory(dir="/tmp") as short_path:
        command = [
            *(llama_server(), "-m", smol_gguf(), "--host", f"{short_path}/s.sock"),
            *("-c", options["total_context"], "-np", fit.slots, "-ub", options["batch"]),
            *("-ctk", options["kv_cache"], "-ctv", options["kv_cache"], "-fa", "on", "-ngl", 0),
            *("--fit", "off", "--threads", 1, "--no-warmup", "-lv", 4),
        ]
        with subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as server:
            try:
                for line in server.stdout:
                    if match := re.search(r"(\w+) buffer size = +([\d.]+) MiB", line):
                        found[match[1]] = found.get(match[1], 0) + float(match[2])
                    if "listening" in line:
                        break
            finally:
                server.kill()
    return found


@pytest.mark.parametrize(
    ("context", "slots", "cache"),
    [
        (512, 1, "f16"),
        (2048, 2, "f16"),
        (8192, 4, "q8_0"),
        (1000, 3, "q4_0"),
        (4096, 1, "q8_0"),
        (300, 8, "f32"),
    ],
)
def test_estimates_match_what_it_allocates(fit_on, context, slots, cache):
    info = read_model_info(locate(str(smol_gguf())))
    fit = fit_on(llamacpp, info, context=context, slots=slots, kv_cache=cache)
    reported = buffers_reported(fit)
    assert fit.kv_bytes / MIB == pytest.approx(reported["KV"], abs=0.0051)  # it prints hundredths
    assert fit.footprint["host"] / MIB == pytest.approx(sum(reported.values()), rel=0.1)
