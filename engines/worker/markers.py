"""A template's markup, as the tokens of one vocabulary."""

from engines.templates.markup import Markup
from engines.worker.driver import Vocabulary


class Markers:
    def __init__(self, vocabulary: Vocabulary, markup: Markup) -> None:
        used = {token for text in markup.texts() for token in vocabulary.encode(text)}
        self.special = {
            vocabulary.text_of(token): token
            for token in used
            if vocabulary.pieces.is_special_token(token)
        }
        """By their spelling, the tokens that a grammar can match only by number."""
        self.control = frozenset(map(vocabulary.text_of, used & vocabulary.control))
        """The control tokens that the parser must see. All others are hidden from it."""
        endings = {ending: vocabulary.encode(ending) for ending in markup.endings}
        self.template_end = {ids[0] for ids in endings.values() if len(ids) == 1} - vocabulary.end
        """The tokens that end a turn although the weights' own files do not say so."""
        self.end = vocabulary.end | self.template_end
        self.endings = frozenset(ending for ending, ids in endings.items() if len(ids) > 1)
        """What ends a turn and is no single token."""
