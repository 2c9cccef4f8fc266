from dataclasses import replace
from pathlib import Path

import pytest

from engines.base import Files, Launch
from engines.command_line import CommandLine, Flags
from engines.headers import converted
from engines.llamacpp import flags, sizing
from engines.spec import Spec
from tests.support import configs


@pytest.fixture
def flags_of(fit_on, tmp_path):
    def flags_of(help_text="", **changes):
        info = replace(converted(configs.outline(tmp_path, configs.GEMMA_3_27B)), **changes)
        spec, files = Spec(model="m", variant="v", engine="llamacpp"), Files(weights=Path("m"))
        fit, line = fit_on(sizing, info, 23.5), CommandLine(help_text, ())
        flags.fill(line, Launch(spec=spec, info=info, fit=fit, files=files, log_file=tmp_path))
        return Flags(line.words())

    return flags_of


def test_checkpoints_are_limited_under_either_name(flags_of):
    assert flags_of().count("--ctx-checkpoints") >= 2
    assert flags_of("--swa-checkpoints N").count("--swa-checkpoints") >= 2


def test_llamacpp_places_the_layers_of_a_model_that_is_not_understood(flags_of):
    known, strange = flags_of(), flags_of(unknown=("`kv_mystery`",))
    assert (known.text("--fit"), known.has("--n-gpu-layers")) == ("off", True)
    assert (strange.text("--fit"), strange.has("--n-gpu-layers")) == ("on", False)
    assert flags_of("--model FILE", unknown=("`kv_mystery`",)).has("--n-gpu-layers")
