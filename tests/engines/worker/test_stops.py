from hypothesis import given
from hypothesis import strategies as st

from engines.worker.stops import Stops

TEXT = st.text("ab\n", max_size=6)


def test_a_stop_string_is_found_across_pieces():
    stops = Stops(["END"])
    assert [stops.feed(piece) for piece in ("the E", "N", "D and more")] == ["the ", "", ""]
    assert stops.found == "END"


def test_a_false_start_is_released_as_soon_as_it_is_one():
    stops = Stops(["END"])
    assert [stops.feed(piece) for piece in ("EN", "E", "MY")] == ["", "EN", "EMY"]


def test_what_is_held_comes_out_at_the_end():
    stops = Stops(["END"])
    assert (stops.feed("EN"), stops.feed("", last=True), stops.found) == ("", "EN", None)


@given(st.lists(TEXT, max_size=8), st.lists(TEXT, max_size=4))
def test_any_split_stops_where_a_reader_of_single_characters_would(pieces, strings):
    text = "".join(pieces)
    expected = (text, None)
    for end in range(len(text) + 1):
        if complete := [stop for stop in strings if stop and text[:end].endswith(stop)]:
            longest = max(complete, key=len)
            expected = (text[: end - len(longest)], longest)
            break
    stops = Stops(strings)
    passed = "".join(map(stops.feed, pieces)) + stops.feed("", last=True)
    assert (passed, stops.found) == expected
