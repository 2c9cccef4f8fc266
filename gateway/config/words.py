"""A command line written as one string, split into words as a shell would. No shell runs it."""

import os
import re
import shlex

_TOKEN = re.compile(
    r"""
    (?P<skipped> \s+ | \\(?=\s|$) | \#.* )   # YAML may have folded the line after a backslash
    | (?P<word> (?: [^\s'"\\] | \\[^\n] | '[^']*' | "(?:[^"\\]|\\[\s\S])*" )++ )
    | (?P<unclosed> . )
    """,
    re.VERBOSE,
)
_OPERATOR = re.compile(r"\|\|?|&&?|;|\d?>.*|&>.*|<")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


def split_words(value: object) -> object:
    """Quotes, backslashes, `# comments` and `~/` are read. Anything but a string is left alone."""
    if not isinstance(value, str):
        return value
    words = []
    for token in _TOKEN.finditer(value):
        if token["unclosed"]:
            raise ValueError(f"a {token['unclosed']} is not closed")
        if not (word := token["word"]):
            continue
        if _OPERATOR.fullmatch(word):
            raise ValueError(f"`{word}` needs a shell; write the command as sh -c '...'")
        [text] = shlex.split(word)
        words.append(os.path.expanduser(text) if word.startswith("~/") else text)  # noqa: PTH111
    return words


def split_command(value: object) -> object:
    if isinstance(value, str) and (assignment := _ASSIGNMENT.match(value.lstrip())):
        raise ValueError(f"set {assignment[0].rstrip('=')} under `env`, not before the program")
    return split_words(value)
