"""The client for every engine that speaks OpenAI's wire format."""

from engines.server.connection import Connection, Endpoint
from engines.server.instance import Server, ServerInstance
from engines.server.managed import launched
from engines.server.remote import connected

__all__ = ["Connection", "Endpoint", "Server", "ServerInstance", "connected", "launched"]
