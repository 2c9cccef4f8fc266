from engines.worker.ngrams import MATCH_TOKENS, Ngrams

# From the ends of the range of token ids, and from where Unicode keeps its surrogates.
PHRASE = [0, 0xD800, 262_143, *range(10, 7 + MATCH_TOKENS)]


def test_it_drafts_what_last_followed_the_same_tokens():
    ngrams = Ngrams([*PHRASE, 1, 2, *PHRASE, 3, 4, 5])
    assert ngrams.draft(4) == []
    ngrams.extend(PHRASE)
    assert (ngrams.draft(2), ngrams.draft(0), ngrams.draft(-1)) == ([3, 4], [], [])


def test_a_short_match_or_a_short_text_drafts_nothing():
    assert Ngrams([*PHRASE, 1, 2, *PHRASE[1:]]).draft(4) == []
    assert Ngrams([7] * MATCH_TOKENS).draft(4) == Ngrams().draft(4) == []
    assert Ngrams([7] * (MATCH_TOKENS + 1)).draft(4) == [7]
