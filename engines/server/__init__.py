"""The client for every engine that speaks OpenAI's wire format."""

from engines.server.channel import Response
from engines.server.connection import Connection
from engines.server.dialer import Endpoint
from engines.server.instance import Server, ServerInstance
from engines.server.managed import launched
from engines.server.remote import connected

__all__ = [
    "Connection",
    "Endpoint",
    "Response",
    "Server",
    "ServerInstance",
    "connected",
    "launched",
]
