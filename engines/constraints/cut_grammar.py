"""Checks an answer that a stop string may have cut against its grammar.

An engine enforces a grammar only as it writes, and knows nothing of whether the text is whole.
"""

from collections.abc import Sequence

from engines.constraints.compiler import as_lark
from engines.messages import GrammarConstraint

_CUT = "because one of `stop` cut it short. Leave that out"


class _Bytes:
    """A tokenizer with a token for each byte, and one for the end."""

    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")
    bos_token_id, eos_token_id, special_token_ids = None, 256, (256,)

    def __call__(self, data: bytes) -> Sequence[int]:
        return list(data)


def problem_of_cut(grammar: GrammarConstraint, text: str, *, surely_cut: bool) -> str | None:
    """Says what is wrong with the answer, if anything is. It blocks.

    Some servers do not say that they met a stop string, and llguidance cannot read every grammar
    that they can. So unless it is `surely_cut`, only an answer that is plainly unfinished is wrong.
    """
    is_whole = _is_whole(grammar, text)
    if is_whole is None:
        return f"cannot be shown to fit its `grammar`, {_CUT}" if surely_cut else None
    return None if is_whole else f"does not complete its `grammar`, {_CUT}"


def _is_whole(grammar: GrammarConstraint, text: str) -> bool | None:
    """`None` if llguidance cannot read the grammar, or cannot follow the text through it."""
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

    try:
        lark = f"start: answer\nanswer: {as_lark(grammar)}"
    except Exception:  # Its converter from GBNF has no narrower class for all that it raises.
        return None
    matcher = LLMatcher(LLTokenizer(TokenizerWrapper(_Bytes())), lark, log_level=0)
    matcher.consume_tokens(list(text.encode()))
    return None if matcher.is_error() else matcher.is_accepting()
