"""`gearshift run`."""

import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import httpx
import msgspec
from cyclopts import Parameter
from rich.console import Console

from engines.installs.commands import started
from engines.weights import is_hub_reference
from engines.weights.choice import is_gguf_name
from gateway.api.models import meant_name
from gateway.cli.chat import Chat
from gateway.cli.client import USUAL_URL, Key, Url, address_of, client_for, error_in, is_local
from gateway.cli.progress import Bars
from gateway.cli.pull import pull_for_chat
from gateway.cli.source import ModelDirs, config_to_serve
from gateway.cli.tables import print_notes
from gateway.config.errors import ConfigError
from gateway.config.load import weights_source
from gateway.config.schema import Config
from gateway.errors import Code, GatewayError, suggest
from gateway.library.pull import hub_reference, prepare
from gateway.library.scan import Library, scan
from gateway.runtime.status import PullState, PullStatus, Status

_POLL_SECONDS = 0.25
_KEPT_LINES = 10
_OPTION = re.compile(r"--[a-z][\w-]*(=\S*)?")  # A prompt may begin with hyphens in other ways.


def run(
    model: str,
    /,
    *prompt: Annotated[str, Parameter(allow_leading_hyphen=True)],
    system: str | None = None,
    models_dir: ModelDirs = None,
    url: Url = USUAL_URL,
    key: Key = None,
) -> None:
    """Chat with a model in the terminal, on a running server or on one started for the chat.

    Parameters
    ----------
    model
        A name from `gearshift list`, a repository to pull first, or a file or folder.
    prompt
        Ask this, print the answer, and exit. Standard input, if it is not a terminal, is added.
    system
        A system prompt, in place of the model's.
    models_dir
        A folder to look in too. Repeat it for more.
    url
        Where a server may be listening.
    key
        The server's API key, if it has keys.
    """
    if option := next(filter(_OPTION.fullmatch, prompt), None):
        raise ConfigError(f"`run` has no option {option}. `gearshift run --help` lists them.")
    piped = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    question = "\n\n".join(filter(str.strip, [" ".join(prompt), piped]))
    if not question and not sys.stdin.isatty():
        raise ConfigError("There is nothing to ask. Give a prompt, or run this in a terminal.")
    with ExitStack() as stack:
        client = stack.enter_context(client_for(url, key))
        if (name := _on_server(client, model, models_dir)) is None:
            name, arguments = _make_ready(model, models_dir)
            client = stack.enter_context(client_for(stack.enter_context(_server(arguments)), None))
        chat = Chat(client, name, system)
        if question:
            chat.ask(question)
        else:
            chat.converse()


def _on_server(client: httpx.Client, model: str, models_dir: ModelDirs) -> str | None:
    """The server's name for the model, pulled if need be. `None` if one must be started here."""
    address, here = address_of(client), is_local(client.base_url)
    try:
        response = client.get(f"/v1/models/{quote(model, safe='/:@', errors='replace')}")
        if response.is_success and b'"owned_by":"gearshift"' in response.content:
            return str(response.json()["id"])
        if (error := error_in(response)) is None:
            raise httpx.HTTPError(
                f"what answers is not Gearshift, with HTTP {response.status_code}"
            )
    except httpx.HTTPError as failure:
        if not here:
            message = f"The server at {address} cannot be used: {failure}. Check GEARSHIFT_URL."
            raise GatewayError(Code.NOT_FOUND, message) from None
        if address != USUAL_URL:
            print_notes(
                [f"No server answers at {address}, so one is started for this chat."], "dim"
            )
        return None
    if error.code is not Code.MODEL_NOT_FOUND:
        advice = "`run` takes its key from --key or GEARSHIFT_KEY."
        raise GatewayError(error.code, f"{address} refused: {error} {advice}")
    if here and (_is_path(model) or _in_library(model, _library(models_dir))):
        print_notes([f"{address} does not serve it, so a server is started for this chat."], "dim")
        return None
    if not is_hub_reference(model):
        raise error
    return _pull_on_server(client, hub_reference(model))


def _library(models_dir: ModelDirs) -> Library:
    return scan(config_to_serve((), None, None, models_dir))


def _in_library(model: str, library: Library) -> str | None:
    with suppress(GatewayError):
        return model if model in library.models else meant_name(model, library.models)
    if not is_hub_reference(model) and (cause := library.why_left_out(model)):
        raise ConfigError(cause)
    return None


def _is_path(model: str) -> bool:
    """A bare word is a model's name, even if a folder here has that name too."""
    source = weights_source(model, Path.cwd())
    return ("/" in model or is_gguf_name(model)) and os.path.lexists(source)


def _make_ready(model: str, models_dir: ModelDirs) -> tuple[str, list[str]]:
    """Do the slow work here, where it can be watched. Gives the name, and arguments for `serve`."""
    if _is_path(model):
        arguments, config = ["--", model], config_to_serve([model], None, None, None)
        [name] = config.models
    else:
        library = _library(models_dir)
        config = library.added_to(Config(library=True))
        arguments = [f"--models-dir={folder}" for folder in models_dir or ()]
        name = _in_library(model, library) or ""
    if not name and is_hub_reference(model):
        pull_for_chat(name := hub_reference(model))
        return name, arguments
    if not name:
        raise ConfigError(
            f"There is no model or file `{model}`; {suggest(model, config.models)} A model on the "
            "hub is written owner/repo[:QUANT]."
        )
    prepare(name, config.models[name], Bars(Console(stderr=True)))
    return name, arguments


@contextmanager
def _server(arguments: Sequence[str]) -> Iterator[str]:
    """Gives the address of a server that ends with this process, however that ends."""
    command = [sys.executable, "-P", "-m", "gateway", "serve", "--port", "0", *arguments]
    # A tuned build takes longer than most chats, and would only be begun.
    with started(command, {**os.environ, "GEARSHIFT_TUNE": "off"}) as server:
        assert server.stdout is not None
        last_lines: deque[str] = deque(maxlen=_KEPT_LINES)
        for line in server.stdout:
            last_lines.append(line)
            if listening := re.search(r"Listening on (http://\S+)$", line):
                break
        else:
            raise ConfigError(f"The server did not start:\n{''.join(last_lines)}")
        reader = threading.Thread(target=last_lines.extend, args=[server.stdout], daemon=True)
        reader.start()
        try:
            yield listening[1]
        finally:
            server.terminate()
            reader.join(timeout=10)


def _pull_on_server(client: httpx.Client, reference: str) -> str:
    """The pull goes on if this command is interrupted."""
    pull = msgspec.json.decode(_admin(client, "pull", {"weights": reference}), type=PullStatus)
    bars = Bars(Console(stderr=True))
    while pull.state is PullState.RUNNING:
        step, shown_bytes = pull.step, 0
        with bars.step(step, pull.total_bytes) as advance:
            while pull.state is PullState.RUNNING and pull.step == step:
                advance(pull.done_bytes - shown_bytes)
                shown_bytes = pull.done_bytes
                time.sleep(_POLL_SECONDS)
                pulls = msgspec.json.decode(_admin(client, "status"), type=Status).pulls
                gone = msgspec.structs.replace(pull, state=PullState.CANCELLED, error="Cancelled.")
                pull = next((each for each in pulls if each.name == pull.name), gone)
    if pull.error:
        raise GatewayError(Code.INVALID_REQUEST, pull.error)
    return pull.name


def _admin(client: httpx.Client, route: str, body: dict[str, str] | None = None) -> bytes:
    try:
        response = client.request("POST" if body else "GET", f"/admin/{route}", json=body)
        return response.raise_for_status().content
    except httpx.HTTPError as failure:
        cause = error_in(failure.response) if isinstance(failure, httpx.HTTPStatusError) else None
        message = f"{address_of(client)} lacks that model, and did not pull it. {cause or failure}"
        raise GatewayError(Code.MODEL_NOT_FOUND, message) from None
