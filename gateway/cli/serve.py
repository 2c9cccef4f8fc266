"""`gearshift serve`."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import uvloop
from cyclopts import Parameter, validators
from rich.console import Console

from engines.progress import Progress
from engines.spec import Task
from gateway.cli.progress import Bars
from gateway.cli.source import ModelDirs, advice_for_no_models, config_to_serve
from gateway.config.schema import Config
from gateway.runtime.runtime import Runtime
from gateway.scheduling.types import State
from gateway.server import GatewayServer

_EXAMPLES: dict[Task, tuple[str, dict[str, object]]] = {
    Task.CHAT: ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    Task.EMBEDDING: ("embeddings", {"input": "Hello!"}),
    Task.RERANK: ("rerank", {"query": "A greeting", "documents": ["Hello!", "Goodbye."]}),
}


def serve(
    *weights: str,
    config: Path | None = None,
    models_dir: ModelDirs = None,
    name: str | None = None,
    host: str | None = None,
    port: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=65535))] = None,
) -> None:
    """Serve the library, or the models of some weights or of a configuration file.

    Parameters
    ----------
    weights
        Files, folders or Hugging Face repositories (`owner/repo[@revision][:QUANT]`). Their
        formats pick the engines. Forms of one model share a name, and other models get their own.
    config
        A configuration file, in place of weights.
    models_dir
        A folder whose models to serve in place, beside the library's: GGUFs, LM Studio's models,
        the Hugging Face cache or Ollama's store. Repeat it for more.
    name
        The name that clients ask for, if the weights are all one model. Default: their own.
    host
        The address to listen on. Default: 127.0.0.1.
    port
        The port to listen on; 0 picks a free one. Default: 8000.
    """
    flags = {key: value for key, value in {"host": host, "port": port}.items() if value is not None}

    def read() -> Config:
        found = config_to_serve(weights, config, name, models_dir)
        return found.model_copy(update={"server": found.server.model_copy(update=flags)})

    settings = read()
    progress = Bars(Console(stderr=True)) if settings.server.log_format == "text" else Progress()
    server = GatewayServer(settings, read if config else None, progress, preload_best=bool(weights))
    uvloop.run(server.run(on_ready=_show_example))


def _show_example(runtime: Runtime, url: str) -> None:
    if not runtime.config.models:
        for line in advice_for_no_models("serve", runtime.config):
            runtime.events.warn(line)
        return
    usable = [
        model
        for model in runtime.status().models
        if any(variant.state is not State.UNAVAILABLE for variant in model.variants)
    ]
    if not usable:
        runtime.events.warn("No model can be served yet, for the reasons above.")
    if not usable or runtime.config.server.log_format != "text":
        return
    model = usable[0]
    route, fields = _EXAMPLES[model.task]
    body = json.dumps({"model": model.name, **fields}, ensure_ascii=False)
    count = f", with {len(usable)} models" if len(usable) > 1 else ""
    key = ' -H "Authorization: Bearer $KEY"' if runtime.config.server.api_keys else ""
    print(
        f"\nReady{count}. The console is at {url}/ and the API at {url}/v1. Try:\n\n"
        f"  curl {shlex.quote(f'{url}/v1/{route}')} -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(body)}\n",
        file=sys.stderr,
        flush=True,
    )
