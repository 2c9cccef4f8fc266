"""Any OpenAI-compatible server, started from the user's own command line."""

import os
import shutil

from engines.base import Engine, Instance, Launch, Traits
from engines.errors import BadSpec, Unavailable
from engines.fit import Budget, Fit, NoFit
from engines.http import launched
from engines.model_info import ModelInfo
from engines.recognise import recognise
from engines.sizing import declared_fit
from engines.spec import Feature, Spec


class Command(Engine):
    name = "command"
    traits = Traits(
        required=frozenset({"command"}),
        optional=frozenset({"args", "env", "stop_command", "remote_model", "api_key"}),
    )

    def validate(self, spec: Spec) -> None:
        texts = (*spec.command, *spec.args, *spec.env.values())
        blanks = [blank for blank in ("{port}", "{socket}") if any(blank in text for text in texts)]
        if len(blanks) != 1:
            raise BadSpec(
                "`command` (or `env`) must hold either {port} or {socket}, where the server is to "
                "listen, as in `my-server --port {port}`. For a server that is already "
                "running, give its `url`."
            )

    def probe(self, spec: Spec) -> str:
        program = spec.command[0]
        found = shutil.which(program, path=spec.env.get("PATH"))
        if found is None:
            where = "is not an executable file" if os.sep in program else "is not on PATH"
            raise Unavailable(f"`{program}` {where}. Install it, or correct `command`.")
        return ""

    def features(self, spec: Spec, info: ModelInfo | None) -> frozenset[Feature]:
        return frozenset(Feature) - {Feature.CONTINUATION}

    def fit(self, spec: Spec, info: ModelInfo | None, budget: Budget) -> Fit | NoFit:
        return declared_fit(spec, budget)

    async def start(self, launch: Launch) -> Instance:
        spec = launch.spec
        async with launched(launch, (*spec.command, *spec.args), api_key=spec.api_key) as server:
            return await recognise(server, spec)
