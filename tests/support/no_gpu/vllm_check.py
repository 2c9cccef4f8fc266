"""Puts command lines through vLLM's own start-up checks, on cards that do not exist.

Run by vLLM's Python: `vllm_check.py CASES.json RESULTS.json`. The argument parser, configuration,
model classes, choice of attention backend and cache arithmetic are vLLM's own, as on CUDA. Models
are built on torch's meta device, so nothing is allocated, and compiled modules are stubs.
"""

import importlib.abc
import json
import re
import sys
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

# ruff: noqa: E402  vLLM can be imported only once the stubs are in place.
import torch
import xgrammar  # noqa: F401  Before the stubs, one of which it would take for real.

card = SimpleNamespace(name="", total_memory=0, major=8, minor=9, multi_processor_count=128)


class Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for the modules that only a CUDA install of vLLM has."""

    NAMES = re.compile(
        r"(torchvision|torchaudio|cutlass|quack|cuda|tilelang|deep_gemm)\b"
        r"|vllm\.(\w*_C(\b|_)|vllm_flash_attn\.(_vllm|cute)|third_party\.flashmla\.)"
    )

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if self.NAMES.match(name) else None

    def exec_module(self, module):
        module.__getattr__, module.__version__ = MagicMock().__getattr__, "1.0"


sys.meta_path.insert(0, Stubs())
torch.cuda.get_device_properties = lambda *_: card
torch.cuda.get_device_capability = lambda *_: (card.major, card.minor)
torch.cuda.get_device_name = lambda *_: card.name
torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
torch.cuda.Stream = torch.cuda.Event = torch.Event = MagicMock
torch.cuda.current_stream = MagicMock()


class Kernels:
    """Has every kernel, and says yes when asked whether the card supports one."""

    def __getattr__(self, name):
        return MagicMock(return_value=True)


torch.ops._C = torch.ops._moe_C = torch.ops._flashkda_C = Kernels()
torch.library.register_fake = lambda *_, **__: lambda function: function

import vllm.platforms
from vllm.platforms.cuda import NonNvmlCudaPlatform


class Platform(NonNvmlCudaPlatform):
    @classmethod
    def get_device_capability(cls, device_id=0):
        return vllm.platforms.interface.DeviceCapability(card.major, card.minor)

    @classmethod
    def device_count(cls):
        return 8


vllm.platforms._current_platform = Platform()

from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention import selector
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec
from vllm.v1.worker.utils import request_memory
from vllm.v1.worker.worker_base import WorkerBase

registry._run_in_subprocess = lambda inspect: inspect()
vllm.config.ReasoningConfig.initialize_token_ids = lambda *_: None  # It needs a tokenizer.
vllm.config.vllm.HAS_TRITON = True  # as with a GPU, where it decides which model runner is used
parser, serve = FlexibleArgumentParser(), ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))


class OnMeta(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith(("cuda", "0")):
            kwargs["device"] = "meta"
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)


def join(name, size=1, rank=0):
    group = MagicMock(world_size=size, rank=rank, rank_in_group=rank)
    group.is_first_rank, group.is_last_rank = rank == 0, rank == size - 1
    group.device_group.size.return_value, group.device_group.rank.return_value = size, rank
    setattr(parallel_state, name, group)


def worker(config, stage):
    """The cache that each layer of a pipeline's stage asks for, and the bytes of its weights."""
    parallel = config.parallel_config
    for name in ("_WORLD", "_DP", "_DCP", "_PCP"):
        join(name)
    for name in ("_TP", "_EP", "_ETP"):
        join(name, parallel.tensor_parallel_size)
    join("_PP", parallel.pipeline_parallel_size, stage)
    config.compilation_config.static_forward_context.clear()
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"), OnMeta():
        model = initialize_model(config)
    Platform.update_block_size_for_backend(config)
    return get_kv_cache_spec(config), sum(p.nbytes for p in model.parameters())


def check(case, result):
    vars(card).update(case["card"])
    selector._cached_get_attn_backend.cache_clear()
    args = parser.parse_args(["serve", *case["argv"]])
    args.model = args.model_tag
    serve.validate(args)
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config(
        UsageContext.OPENAI_API_SERVER
    )
    free = SimpleNamespace(
        total_memory=card.total_memory, free_memory=case["free_bytes"], device_=0
    )
    request_memory(free, config.cache_config)

    result["context"] = config.model_config.max_model_len
    if config.cache_config.kv_cache_memory_bytes is None:  # An encoder has no cache to check.
        return

    with set_current_vllm_config(config):
        stages = range(config.parallel_config.pipeline_parallel_size)
        specs, weights = zip(*(worker(config, stage) for stage in stages), strict=True)
        result["weights_bytes"] = max(weights)
        register_all_kvcache_specs(config)
        layouts = WorkerBase.get_supported_kv_cache_layouts(SimpleNamespace(vllm_config=config))
        resolve_kv_cache_layout(config, [layouts], [s for each in specs for s in each.values()])
        whole = {name: spec for each in specs for name, spec in each.items()}
        groups = kv_cache_utils.get_kv_cache_groups(config, whole)
        shares = [kv_cache_utils._project_kv_cache_groups_to_worker(groups, each) for each in specs]
        result["least_bytes"] = max(
            kv_cache_utils._max_memory_usage_bytes_from_groups(config, share)
            + kv_cache_utils._pool_bytes_per_block(config, share)  # the block that it keeps back
            for share in shares
        )
        pools = [config.cache_config.kv_cache_memory_bytes] * len(specs)
        [cache, *_] = kv_cache_utils.get_kv_cache_configs(config, list(specs), pools)
    if cache.has_mamba_layers and not config.model_config.enforce_eager:
        # vLLM checks this as it captures CUDA graphs, which cannot be done here.
        assert config.scheduler_config.max_num_seqs <= cache.num_blocks
    result["compile_key"] = config.scheduler_config.compute_hash()
    result["context"] = config.model_config.max_model_len


results = []
for case in json.loads(Path(sys.argv[1]).read_text()):
    results.append({})
    try:
        check(case, results[-1])
    except (Exception, SystemExit):
        results[-1]["error"] = traceback.format_exc()
Path(sys.argv[2]).write_text(json.dumps(results))
