"""What a server's list of models says about it, and about one of them."""

from dataclasses import dataclass
from typing import Any

from engines.http.client import HttpClient


@dataclass(frozen=True)
class Listing:
    names: tuple[str, ...]
    owner: str | None = None
    """Most servers give their own name here."""
    context: int | None = None

    def context_within(self, planned: int | None) -> int | None:
        """Tokens per request. A server may round its context up, which changes no promise."""
        return min(filter(None, (self.context, planned)), default=None)


async def read_listing(client: HttpClient, model: str) -> Listing:
    data = (await client.look_up("models")).get("data")
    entries = [e for e in data if isinstance(e, dict)] if isinstance(data, list) else []
    names = tuple(str(entry.get("id")) for entry in entries)
    if not entries:
        return Listing(names)
    entry = entries[names.index(model) if model in names else 0]
    is_ours = model in names or len(names) == 1
    return Listing(names, str(entry.get("owned_by")), _context(entry) if is_ours else None)


def _context(entry: dict[str, Any]) -> int | None:
    meta = entry.get("meta")
    stated = (
        entry.get("max_model_len"),  # vLLM
        meta.get("n_ctx") if isinstance(meta, dict) else None,  # llama-server
        entry.get("context_length"),
    )
    return next((value for value in stated if isinstance(value, int) and value > 0), None)
