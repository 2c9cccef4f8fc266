"""The characters that a pattern means by `\\p{...}`."""

import unicodedata
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import groupby

from engines.constraints.expressions import ANY_CHARACTER, LAST_CHARACTER, Characters


@lru_cache(64)
def unicode_property(name: str) -> Characters | None:
    if name in _categories():
        return Characters.within(_categories()[name])
    # Python knows no scripts or emoji, but the validator's regexes do. A worker has no validator.
    try:
        import jsonschema_rs

        all_have, any_has = (
            jsonschema_rs.validator_for({"pattern": pattern}).is_valid
            for pattern in (rf"^\p{{{name}}}*$", rf"\p{{{name}}}")
        )
    except (ImportError, ValueError):
        return None

    def ranges_in(text: str) -> Iterator[tuple[int, int]]:
        if all_have(text):
            yield ord(text[0]), ord(text[-1])
        elif any_has(text):
            yield from ranges_in(text[: len(text) // 2])
            yield from ranges_in(text[len(text) // 2 :])

    runs = ("".join(map(chr, range(first, last + 1))) for first, last in ANY_CHARACTER.ranges)
    return Characters.within(each for run in runs for each in ranges_in(run))


@cache
def _categories() -> dict[str, list[tuple[int, int]]]:
    found: dict[str, list[tuple[int, int]]] = {}
    first = 0
    for category, run in groupby(map(unicodedata.category, map(chr, range(LAST_CHARACTER + 1)))):
        last = first + len(list(run)) - 1
        for name in (category, category[0]):
            found.setdefault(name, []).append((first, last))
        first = last + 1
    return found
