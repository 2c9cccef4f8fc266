"""The command line of the ExLlama worker."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from engines.errors import BadSpec
from engines.worker.ngrams import DRAFT_TOKENS

INSTANCE_KEY = "worker"  # The name of the one instance on its `RpcServer`.


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    engine: str
    socket: Path
    weights: Path
    draft: Path | None
    chat_template: Path | None
    context: int
    slots: int
    cache_tokens: int
    kv_cache: str
    gpu_split: list[float] | None
    """The GiB that each GPU may give."""
    tensor_parallel: bool
    draft_tokens: int
    speculation: str | None
    """How to draft with no draft model: "ngrams", or "mtp" if the library can load the head."""
    checkpoint_mib: int = 0
    """The RAM in which ExLlamaV3 keeps copies of windows and recurrent state."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadSpec(
            f"`args`: {message}. ExLlama takes --tensor-parallel and --draft-tokens N (1 to 7)."
        )


def user_flags() -> argparse.ArgumentParser:
    """The flags that a variant's `args` may hold."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--tensor-parallel", action="store_true")
    # The libraries check at most 8 positions in one pass.
    parser.add_argument("--draft-tokens", type=int, choices=range(1, 8), default=DRAFT_TOKENS)
    return parser


def read_options(argv: Sequence[str]) -> WorkerOptions:
    parser = argparse.ArgumentParser(parents=[user_flags()])
    parser.add_argument("engine")
    parser.add_argument("--socket", type=Path, required=True)
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--draft", type=Path)
    parser.add_argument("--chat-template", type=Path)
    parser.add_argument("--context", type=int, required=True)
    parser.add_argument("--slots", type=int, required=True)
    parser.add_argument("--cache-tokens", type=int, required=True)
    parser.add_argument("--kv-cache", default="fp16")
    parser.add_argument("--gpu-split", type=lambda text: [float(n) for n in text.split(",")])
    parser.add_argument("--speculation", choices=("ngrams", "mtp"))
    parser.add_argument("--checkpoint-mib", type=int, default=4096)
    return WorkerOptions(**vars(parser.parse_args(argv)))
