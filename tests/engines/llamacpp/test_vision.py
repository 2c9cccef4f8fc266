import base64
import json
import struct
import subprocess
from functools import partial

import pytest

from engines.atomic import make_once
from engines.installs import environment
from engines.llamacpp.convert import as_gguf
from engines.llamacpp.engine import LlamaCpp
from engines.llamacpp.source import llamacpp_source
from engines.progress import Progress
from engines.spec import Feature
from engines.weights import locate
from tests.support import DEV_CACHE, real
from tests.support.asking import ask, chat
from tests.support.launching import launch_of, started

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def convert_projector(folder):
    (source := folder / "source").mkdir()
    for file in locate(SMOL_VLM).fetch(Progress()).iterdir():
        (source / file.name).symlink_to(file)
    # As published, it enlarges any image to 17 tiles, each of which takes a CPU many seconds.
    settings = source / "preprocessor_config.json"
    one_tile = json.loads(settings.read_text()) | {"size": {"longest_edge": 512}}
    settings.unlink()
    settings.write_text(json.dumps(one_tile))
    python = environment.latest("converter") / "bin" / "python"
    converter = llamacpp_source(Progress()) / "convert_hf_to_gguf.py"
    flags = ["--mmproj", "--outtype", "q8_0", "--outfile", folder / "mmproj.gguf"]
    subprocess.run([python, converter, source, *flags], check=True)


def square(red, green, blue, side=32):
    pixels = bytes([blue, green, red]) * side**2
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, side, side, 1, 24)
    return "data:image/bmp;base64," + base64.b64encode(header + pixels).decode()


@pytest.mark.full
@pytest.mark.timeout(1800)
async def test_with_a_projector_it_sees_an_image(tmp_path):
    weights, folder = as_gguf(locate(SMOL_VLM), Progress()), DEV_CACHE / "smolvlm-projector"
    make_once(folder, partial(convert_projector, folder), Progress())
    variant = real.llamacpp_variant(weights=str(weights), mmproj=str(folder / "mmproj.gguf"))
    launch = launch_of(variant, tmp_path)
    assert Feature.VISION in LlamaCpp().features(launch.spec, launch.info)
    content = [
        {"type": "image_url", "image_url": {"url": square(255, 0, 0)}},
        {"type": "text", "text": "What colour is this?"},
    ]
    request = chat([{"role": "user", "content": content}])
    async with started(launch) as instance:
        assert "red" in (await ask(instance, request)).text.lower()
        assert await instance.count_tokens(request) is None
