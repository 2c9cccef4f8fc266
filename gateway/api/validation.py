"""Reads a request's JSON within limits, into typed values or a 400 that names the field."""

import asyncio
import codecs
import gc
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar

import msgspec
from msgspec import Meta
from starlette.types import Message, Receive, Scope

from engines import offload
from engines.offload import LARGE_BYTES, MANY_VALUES, apart, count_values, if_large, large_bytes
from gateway.api.encodings import unpacking, with_whole_characters
from gateway.config.schema import Limits
from gateway.errors import Code, GatewayError

# Twice what a JSON schema of 15 nested objects needs, and far below any parser's recursion limit.
MAX_DEPTH = 64
# A decoded value costs about 100 bytes, so 32 MiB of "[]," would otherwise take most of a gigabyte.
MAX_VALUES = 1_000_000
MAX_FIELDS = 1024  # SillyTavern, which sends every engine's settings at once, has about a hundred.

NO_LIMIT = 2**31 - 1
"""What a limit on an answer's length becomes, however a client says that there is none."""
NULL = msgspec.Raw(b"null")

_LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# To llama.cpp and Ollama, -2 is "until the context is full". OpenAI's Realtime API has "inf".
_UNLIMITED = (-1, -2)

# Java's examples often give the character set as the encoding.
_NOT_PACKED = (b"", b"identity", b"utf-8")

_CHECKED_HERE_BYTES = 2**21  # Mending this many broken characters takes 50 ms.
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_VALUES = msgspec.json.Decoder()

T = TypeVar("T")

_PLACE = re.compile(r" - at (?:`key` in )?`\$([^`]*)`$")
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_MAX_QUOTED_CHARACTERS = 200  # A complaint may quote the value, which may be megabytes long.

_decoder: Callable[..., msgspec.json.Decoder[Any]] = cache(msgspec.json.Decoder)

Token = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Prompts: TypeAlias = str | list[str | Token | list[Token]]


class Arriving:
    """Inside `with`, counts a body that has not yet reached the queue, which will then count it."""

    total_bytes: ClassVar[int] = 0

    def __init__(self, size_bytes: int = 0) -> None:
        self._size_bytes = size_bytes

    def __enter__(self) -> Self:
        Arriving.total_bytes += self._size_bytes
        return self

    def __exit__(self, *_: object) -> None:
        Arriving.total_bytes -= self._size_bytes

    def grow(self, size_bytes: int) -> None:
        self._size_bytes += size_bytes
        Arriving.total_bytes += size_bytes


async def read_json(
    scope: Scope, receive: Receive, limits: Limits
) -> tuple[dict[str, msgspec.Raw], int]:
    """The body's top-level fields, each still encoded and known to decode, and its size."""
    encodings = []
    for name, value in scope["headers"]:
        if name == b"content-length" and value.isdigit() and float(value) > limits.max_body:
            raise _too_large(limits.max_body)
        if name == b"content-encoding" and value.lower() not in _NOT_PACKED:
            encodings.append(value.decode("latin-1").lower())
    if encodings:
        receive = unpacking(_within(limits, receive), ", ".join(encodings))
    arrived = "gearshift.body_arrived" in scope  # Most come with their head, and need no timer.
    try:
        async with nullcontext() if arrived else asyncio.timeout(limits.client_timeout):
            body = await _read(receive, limits)
    except TimeoutError:
        raise GatewayError(
            Code.REQUEST_TIMEOUT,
            f"The request body did not arrive within {limits.client_timeout:g} s. "
            "Send it again, or raise limits.client_timeout.",
        ) from None
    if len(body) <= LARGE_BYTES:
        return _fields_of(body, limits), len(body)
    large_bytes.set(len(body))
    with Arriving(len(body)):
        return await if_large(_fields_of, body, limits), len(body)


def _within(limits: Limits, receive: Receive) -> Receive:
    """Packed bytes have the limit too, since any number of them can unpack to nothing."""
    received_bytes = 0

    async def counted() -> Message:
        nonlocal received_bytes
        message = await receive()
        received_bytes += len(message.get("body", b""))
        if received_bytes > limits.max_body:
            raise _too_large(limits.max_body)
        return message

    return counted


async def _read(receive: Receive, limits: Limits) -> bytes:
    message = await receive()
    whole: bytes = message.get("body", b"")
    if whole and not message.get("more_body") and len(whole) <= limits.max_body:
        return whole  # as most arrive
    body = bytearray()
    with Arriving() as arriving:
        while message["type"] == "http.request":
            chunk: bytes = message.get("body", b"")
            if len(body) + len(chunk) > limits.max_body:
                raise _too_large(limits.max_body)
            if not message.get("more_body"):
                return b"".join((body, chunk)) if body else chunk
            if Arriving.total_bytes + len(chunk) > max(limits.max_queued_bytes, limits.max_body):
                raise GatewayError(
                    Code.QUEUE_FULL,
                    "Too many large requests are arriving at once. "
                    "Try again shortly, or raise limits.max_queued_bytes.",
                    retry_seconds=1,
                )
            body += chunk
            arriving.grow(len(chunk))
            message = await receive()
        raise _bad_body("The connection closed before the request body was complete.")


def _fields_of(body: bytes, limits: Limits) -> dict[str, msgspec.Raw]:
    body = body.removeprefix(codecs.BOM_UTF8)
    if len(body) <= LARGE_BYTES:
        return _FIELDS.decode(_check(body, limits.max_body) or body)
    if (values := count_values(body)) > MAX_VALUES:
        raise GatewayError(
            Code.REQUEST_TOO_LARGE,
            f"The request body has over {MAX_VALUES:,} commas and opening brackets. "
            "Split it into smaller requests.",
        )
    if values > MANY_VALUES or len(body) > _CHECKED_HERE_BYTES:
        body = apart(_check, body, limits.max_body) or body
    else:
        body = _check(body, limits.max_body) or body
    return _FIELDS.decode(body)


def _check(body: bytes, max_bytes: int) -> bytes | None:
    """Refuse a body that could not be read. If its characters need mending, return it mended."""
    mended = None
    try:
        # Raw fields are only skimmed. Decoding them once finds bad UTF-8 and numbers out of range.
        try:
            document = _VALUES.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError):
            mended = with_whole_characters(body)
            if len(mended) > max_bytes:
                raise _too_large(max_bytes) from None
            document = _VALUES.decode(mended)
    except RecursionError:
        raise _too_deep() from None
    except msgspec.DecodeError as error:
        raise _bad_body(f"The request body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(document, dict):
        raise _bad_body('The request body must be a JSON object, such as {"model": ...}.')
    if len(document) > MAX_FIELDS:
        raise invalid("body", f"It has {len(document):,} fields; the limit is {MAX_FIELDS:,}.")
    if is_too_deep(document):
        raise _too_deep()
    return mended


def is_too_deep(document: object) -> bool:
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        # The members of every list and dict on this level, gathered in C. Scalars have none.
        level = gc.get_referents(*level)
        if not level:
            return False
    return True


def _bad_body(message: str) -> GatewayError:
    return GatewayError(Code.INVALID_REQUEST, message)


def _too_deep() -> GatewayError:
    return _bad_body(f"The request body is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _too_large(max_bytes: int) -> GatewayError:
    return GatewayError(
        Code.REQUEST_TOO_LARGE,
        f"The request body is over {max_bytes:,} bytes, packed or unpacked. "
        "Send less, or raise limits.max_body.",
    )


def invalid(param: str, problem: str) -> GatewayError:
    return GatewayError(Code.INVALID_REQUEST, f"`{param}`: {problem}", param=param)


def parse(kind: type[T], fields: Mapping[str, Any]) -> T:
    """Read fields, each a plain value or still `Raw`, as a struct. Unknown ones are ignored."""
    source = msgspec.json.encode(fields)
    try:
        large = len(source) > LARGE_BYTES
        value: T = offload.decode(source, kind) if large else _decoder(kind).decode(source)
    except msgspec.DecodeError:
        value = decode_leniently(kind, msgspec.json.encode(with_no_limit(fields)))
    return value


def with_no_limit(fields: Mapping[str, Any]) -> dict[str, Any]:
    unlimited = (name for name in _LENGTHS if name in fields and _is_unlimited(fields[name]))
    return {**fields, **dict.fromkeys(unlimited, NO_LIMIT)}


def _is_unlimited(length: object) -> bool:
    try:
        number: float = _decoder(float, strict=False).decode(msgspec.json.encode(length))
    except msgspec.DecodeError:
        return False
    return number in _UNLIMITED or number > NO_LIMIT


def decode_leniently(kind: type[T], source: bytes | msgspec.Raw, param: str = "") -> T:
    """As `decode`, but "0.7" is a number, 100.0 a whole one, and "true" or 1 is true."""
    try:
        value: T = offload.decode(source, kind, strict=False)
    except msgspec.DecodeError as error:
        raise _explain(str(error), param) from None
    return value


def decode(kind: type[T], source: bytes | msgspec.Raw, param: str = "") -> T:
    """Read JSON that is known to be well formed. `param` is where in the request it was."""
    try:
        large = len(source) > LARGE_BYTES
        value: T = offload.decode(source, kind) if large else _decoder(kind).decode(source)
    except msgspec.DecodeError as error:
        raise _explain(str(error), param) from None
    return value


def _explain(complaint: str, param: str) -> GatewayError:
    if place := _PLACE.search(complaint):
        complaint, param = complaint[: place.start()], param + place[1].replace("[...]", "")
    if missing := _MISSING.fullmatch(complaint):
        complaint, param = "This field is required", f"{param}.{missing[1]}"
    return invalid(param.lstrip(".") or "body", f"{complaint[:_MAX_QUOTED_CHARACTERS]}.")


def list_prompts(
    prompts: Prompts, param: str, limit: int, *, empty_texts: bool = False
) -> list[str | list[int]]:
    """OpenAI has four forms of plain input: a text, its tokens, or a list of either."""
    if isinstance(prompts, str):
        prompts = [prompts]
    whole = [prompt for prompt in prompts if not isinstance(prompt, int)]
    if not whole:
        whole = [[token for token in prompts if isinstance(token, int)]]
    elif len(whole) < len(prompts):
        raise invalid(param, "Token ids cannot be mixed with texts or lists.")
    if not all(each or (empty_texts and each == "") for each in whole):
        raise invalid(param, "It cannot be empty, nor hold anything empty.")
    if len(whole) > limit:
        raise invalid(param, f"It has {len(whole)} entries; the limit is {limit}.")
    return whole
