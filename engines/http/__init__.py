"""The client for every engine that speaks OpenAI's wire format."""

from engines.http.client import CONTROL_SECONDS, Endpoint, HttpClient
from engines.http.discovery import Listing, read_listing
from engines.http.forced_call import Events
from engines.http.instance import EngineServer, ServerInstance, alternatives_wanted, plain
from engines.http.managed import launched
from engines.http.remote import connected
from engines.http.stream import StreamParser
from engines.http.transport import HttpResponse

__all__ = [
    "CONTROL_SECONDS",
    "Endpoint",
    "EngineServer",
    "Events",
    "HttpClient",
    "HttpResponse",
    "Listing",
    "ServerInstance",
    "StreamParser",
    "alternatives_wanted",
    "connected",
    "launched",
    "plain",
    "read_listing",
]
