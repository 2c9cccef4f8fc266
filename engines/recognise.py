"""Tell which program a server of the user's is, so that its known quirks can be removed."""

from engines.server import Server, ServerInstance
from engines.spec import Spec


async def recognise(server: Server, spec: Spec) -> ServerInstance:
    return ServerInstance(server, spec.remote_model or spec.model)
