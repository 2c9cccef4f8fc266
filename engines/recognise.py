"""Tells which program a server of the user's is, so that its known quirks can be removed."""

import re
from typing import Any

from engines.base import Loaded
from engines.constraints.compiler import as_gbnf
from engines.errors import Fault, Refused, StartFailed
from engines.http import EngineServer, HttpResponse, Listing, ServerInstance, read_listing
from engines.llamacpp.instance import LlamaCppInstance
from engines.messages import Constraint, Delta, Generation, GrammarConstraint
from engines.offload import compute
from engines.ollama import OllamaInstance, names_the_model
from engines.spec import Spec
from engines.vllm.instance import VllmInstance

# The gateway may add these by itself, and a strict server refuses what OpenAI does not define.
_EXTENSIONS = ("chat_template_kwargs", "top_k", "min_p", "repetition_penalty", "stream_options")
_UNKNOWN = re.compile(r"unknown|unrecogni[sz]ed|unsupported|extra (inputs|fields)", re.I)
_SHIBBOLETH = "q7z"
_GRAMMAR_TRIAL = Generation(
    "chat",
    {
        "messages": [{"role": "user", "content": "Hi"}],
        "grammar": f'root ::= "{_SHIBBOLETH}"',
        "max_tokens": 8,
    },
)


async def recognise(server: EngineServer, spec: Spec) -> ServerInstance:
    model = spec.remote_model or spec.model
    listing = await read_listing(server.client, model)
    loaded = Loaded(context=listing.context_within(spec.context))
    if listing.owner == "llamacpp":
        return LlamaCppInstance(server, model, loaded, may_sleep=True)
    if listing.owner == "vllm":
        if model not in listing.names:
            raise _no_such_model(model, listing)
        return VllmInstance(server, model, loaded)
    if await _is_ollama(server):
        if not any(names_the_model(name, model) for name in listing.names):
            raise _no_such_model(model, listing)
        return OllamaInstance(server, model, loaded)
    return UnknownInstance(server, model, loaded)


async def _is_ollama(server: EngineServer) -> bool:
    try:  # Others imitate its API, but not its greeting.
        return await server.client.get("/") == (200, b"Ollama is running")
    except Fault:
        return False


def _no_such_model(model: str, listing: Listing) -> StartFailed:
    return StartFailed(
        f"The server has no model `{model}`. Set the variant's `remote_model` to one that it has: "
        f"{', '.join(listing.names[:20]) or 'there are none yet'}."
    )


class UnknownInstance(ServerInstance):
    """Any other server. It is sent everything, until it says that it does not know a field."""

    _refused: frozenset[str] = frozenset()
    _enforces_gbnf: bool | None = None

    def payload(self, request: Generation) -> dict[str, Any]:
        body = super().payload(request)
        for name in self._refused:
            body.pop(name, None)
        return body

    async def constraint_fields(self, request: Generation, wanted: Constraint) -> dict[str, Any]:
        if isinstance(wanted, GrammarConstraint):
            grammar = await compute(as_gbnf, wanted)
            if await self._passes_grammar_trial():
                return {"grammar": grammar.text}
        return await super().constraint_fields(request, wanted)

    async def _passes_grammar_trial(self) -> bool:
        """It may be a proxy before llama-server. Most other servers would ignore a grammar."""
        if self._enforces_gbnf is None:
            try:
                texts = [
                    e.text async for e in self.generate(_GRAMMAR_TRIAL) if isinstance(e, Delta)
                ]
            except Refused:
                texts = []
            self._enforces_gbnf = "".join(texts) == _SHIBBOLETH
        return self._enforces_gbnf

    async def send(self, request: Generation) -> HttpResponse:
        while True:
            left_out = self._refused
            try:
                return await super().send(request)
            except Refused as refusal:
                named = {name for name in _EXTENSIONS if name in str(refusal)} - left_out
                if not (named and _UNKNOWN.search(str(refusal))):
                    raise
                self._refused |= named
