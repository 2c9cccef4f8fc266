"""An OpenAI-compatible server that is already running, here or elsewhere."""

from yarl import URL

from engines.base import Engine, Instance, Launch, Traits
from engines.errors import BadSpec
from engines.fit import Budget, Fit, NoFit
from engines.http import Endpoint, connected
from engines.model_info import ModelInfo
from engines.recognise import recognise
from engines.sizing import declared_fit
from engines.spec import Feature, Spec


class OpenAi(Engine):
    name = "openai"
    traits = Traits(
        required=frozenset({"url"}),
        optional=frozenset({"remote_model", "api_key"}),
        start_seconds=0.1,
        external=True,
    )

    def validate(self, spec: Spec) -> None:
        _endpoint(spec)

    def features(self, spec: Spec, info: ModelInfo | None) -> frozenset[Feature]:
        return frozenset(Feature) - {Feature.CONTINUATION}

    def fit(self, spec: Spec, info: ModelInfo | None, budget: Budget) -> Fit | NoFit:
        return declared_fit(spec, budget)

    async def start(self, launch: Launch) -> Instance:
        async with connected(_endpoint(launch.spec)) as server:
            return await recognise(server, launch.spec)


def _endpoint(spec: Spec) -> Endpoint:
    try:
        url = URL((spec.url or "").strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise BadSpec("`url` must be an http or https address, such as http://127.0.0.1:11434/v1.")
    if url.user or url.password:
        raise BadSpec("`url` must not hold a name or password. Give the key as `api_key`.")
    key = (spec.api_key or "").strip()  # A key read from a file often ends in a newline.
    if not key.isprintable():
        raise BadSpec("`api_key` holds a line break or another control character. Remove it.")
    if url.path == "/":
        url = url.with_path("/v1", keep_query=True)
    return Endpoint(str(url), api_key=key or None)
