"""The client for every engine that speaks OpenAI's wire format."""

from engines.http.answer import StreamParser
from engines.http.channel import HttpResponse
from engines.http.client import CONTROL_SECONDS, HttpClient
from engines.http.dialer import Endpoint
from engines.http.forced_call import Events
from engines.http.instance import EngineServer, ServerInstance
from engines.http.listing import Listing, read_listing
from engines.http.managed import launched
from engines.http.remote import connected
from engines.http.request import alternatives_wanted, plain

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
