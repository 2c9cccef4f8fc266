"""Server-sent events, framed on bytes so that it does not matter how they were split."""

from engines.errors import Fault

MAX_EVENT_BYTES = 16 * 2**20  # Far above any chunk; it bounds memory if a server goes astray.
_LF, _CR = b"\n\r"  # As numbers, since `in` finds a number several times sooner than bytes.
_BOM = b"\xef\xbb\xbf"


class EventFramer:
    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        """The data of each event that these bytes complete."""
        if self._after_cr or _CR in data:
            data = self._with_plain_newlines(data)
        if unfinished := self._unfinished:
            # Looking only at what is new keeps the cost linear, however small the pieces.
            complete = b"\n\n" in unfinished[-1:] + data
            unfinished += data
            if not complete:
                if len(unfinished) > MAX_EVENT_BYTES:
                    raise Fault(f"The engine sent an event of over {MAX_EVENT_BYTES:,} bytes.")
                return []
            data = bytes(unfinished)
            unfinished.clear()
        elif data[:7] == b"data: {" and data[-2:] == b"\n\n" and _LF not in (event := data[6:-2]):
            return [event]  # Exactly one event, as for nearly every token.
        *events, rest = data.split(b"\n\n")
        unfinished += rest
        payloads = []
        for event in events:
            plain = event[:6] == b"data: " and _LF not in event
            if payload := event[6:] if plain else _data_of(event):
                payloads.append(payload)
        return payloads

    def _with_plain_newlines(self, data: bytes) -> bytes:
        if not data:
            return data
        after_cr, self._after_cr = self._after_cr, data.endswith(b"\r")
        if after_cr:
            data = data.removeprefix(b"\n")
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _data_of(event: bytes) -> bytes:
    lines = []
    for line in event.removeprefix(_BOM).split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            lines.append(value.removeprefix(b" "))
        elif field == b"error":  # How llama-server reported a failure until late 2025.
            return b'{"error":%b}' % value
    return b"\n".join(lines)
