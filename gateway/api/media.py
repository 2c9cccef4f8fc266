"""Which images, sounds and videos a request may hand to an engine.

An engine opens whatever URL it is given, with the rights and the network of this machine.
"""

import re

from gateway.api.validation import invalid

_BASE64 = re.compile(r"[A-Za-z0-9+/=\r\n]*")


def check_url(url: str, param: str, may_fetch: bool) -> str:
    if url.startswith("data:"):
        return url
    if not url[:8].lower().startswith(("http://", "https://")):
        raise invalid(param, "Expected a data: URL. Files and other schemes are never opened.")
    if not may_fetch:
        raise invalid(
            param, "URLs are not fetched. Send a data: URL, or set `server.fetch_images: true`."
        )
    return url


def check_base64(data: str, param: str) -> str:
    """Some engines take a URL where the format has base64."""
    if not _BASE64.fullmatch(data):
        raise invalid(param, "Expected base64.")
    return data
