import pytest

from gateway.config.units import Rate, parse_duration, parse_rate, parse_size


@pytest.mark.parametrize("text", ["24GiB", "24 GB", "24gb", " 24 G ", "24576 MiB", 24 * 2**30])
def test_a_size_is_read_however_it_is_spelt(text):
    assert parse_size(text) == 24 * 2**30


@pytest.mark.parametrize("text", ["", "lots", "-1GB", "24 GHz", "7,5 GB", "1e9", "9" * 400 + "GB"])
def test_what_is_not_a_size_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="write it like 24GiB"):
        parse_size(text)


def test_a_size_of_a_few_bytes_is_taken_for_a_forgotten_unit():
    with pytest.raises(ValueError, match="no unit; write it like 24GiB"):
        parse_size(24)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("15 MIN", 900), ("1h30m", 5400), ("1h 30m", 5400), ("250ms", 0.25), (5, 5)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "-5s", "1h30", "5 fortnights", "1,5h"])
def test_what_is_not_a_duration_is_refused(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("text", "rate"), [("60/min", Rate(60, 60)), ("5 / S", Rate(5, 1)), ("9/10m", Rate(9, 600))]
)
def test_rates(text, rate):
    assert parse_rate(text) == rate


@pytest.mark.parametrize("text", ["0/s", "fast", "5/0s", "5/never"])
def test_what_is_not_a_rate_is_refused(text):
    with pytest.raises(ValueError, match="not a rate"):
        parse_rate(text)
