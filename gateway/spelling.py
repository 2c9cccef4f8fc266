"""The hint that follows a name that is not known."""

from collections.abc import Iterable
from difflib import get_close_matches

_LONGEST_NAME = 200  # comparing is quadratic, and a client may send megabytes


def suggest(name: str, known: Iterable[str]) -> str:
    """Either "did you mean `slots`?" or, if nothing is close, the choices."""
    choices = {choice.lower(): choice for choice in known}
    if close := get_close_matches(name[:_LONGEST_NAME].lower(), choices, n=1):
        return f"did you mean `{choices[close[0]]}`?"
    return f"the choices are {', '.join(choices.values())}."
