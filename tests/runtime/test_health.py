from time import monotonic

from gateway.runtime.stalls import MEDIA_SECONDS, StallDetector


def test_an_image_is_given_time_to_be_read_but_not_for_ever():
    stalls = StallDetector()
    text = stalls.begin(prompt_tokens=10)
    text.waiting_since = monotonic() - 150
    assert stalls.overdue(120) == [text]

    image = stalls.begin(prompt_tokens=10, media=True)
    assert stalls.overdue(120) == []
    image.waiting_since = monotonic() - 150 - MEDIA_SECONDS
    assert stalls.overdue(120) == [image]
