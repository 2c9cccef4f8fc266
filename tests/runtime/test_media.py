import base64
import io

import pytest
from PIL import Image

from engines.errors import Refused
from gateway.runtime import media as module
from gateway.runtime.media import Media

NOTE = "[Image left out: it cannot be read here.]"


def picture(format, size=(8, 4), colour="red", mode="RGB", **options):
    file = io.BytesIO()
    Image.new(mode, size, colour).save(file, format, **options)
    return file.getvalue()


def part(data, type="image/png"):
    url = f"data:{type};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


async def converted(*messages, refusable=False):
    media = Media(list(messages), refusable=refusable)
    await media.convert_images()
    return media


async def shown(given):
    """The type and the image that an engine gets."""
    [link] = [each["image_url"] for each in (await converted(user(given))).messages[0]["content"]]
    assert link["detail"] == "low"
    type, _, data = link["url"].partition(";base64,")
    return type, Image.open(io.BytesIO(base64.b64decode(data, validate=True)))


@pytest.mark.parametrize("format", ["WEBP", "AVIF", "GIF", "BMP", "TIFF"])
async def test_a_format_that_not_every_engine_reads_becomes_png(format):
    type, image = await shown(part(picture(format), f"image/{format.lower()}"))
    assert (type, image.format, image.size) == ("data:image/png", "PNG", (8, 4))
    assert image.getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=8)


async def test_png_and_jpeg_keep_their_bytes_and_get_their_true_type():
    jpeg = picture("JPEG")
    wrapped = part(jpeg, "application/octet-stream")
    wrapped["image_url"]["url"] = wrapped["image_url"]["url"].rstrip("=").replace("AA", "A\nA")
    media = await converted(user(part(picture("PNG")), wrapped))
    assert media.messages == [user(part(picture("PNG")), part(jpeg, "image/jpeg"))]


async def test_a_photograph_is_turned_upright_and_clear_pixels_are_white():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert (await shown(part(picture("JPEG", exif=exif))))[1].size == (4, 8)
    _, image = await shown(part(picture("WEBP", colour=(0, 0, 0, 0), mode="RGBA")))
    assert image.getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    "data", [b"", b"<svg/>", b"%PDF-1.7", picture("PNG", (99, 99))[:-60], picture("PPM")]
)
async def test_a_damaged_image_is_a_note_unless_it_is_the_newest(data):
    media = await converted(user(part(data)), user(part(picture("PNG"))), refusable=True)
    assert (media.messages[0]["content"], media.replaced) == (NOTE, {"image"})
    with pytest.raises(Refused, match="last message cannot be read: it is damaged"):
        await converted(user(part(data)), refusable=True)


async def test_pixels_are_bounded_before_they_are_decoded(monkeypatch):
    huge = picture("PNG", (9000, 9000), 0, "1")
    with pytest.raises(Refused, match="over 67,108,864 pixels"):
        await converted(user(part(huge)), refusable=True)
    monkeypatch.setattr(module, "MAX_REQUEST_PIXELS", 40)
    media = await converted(user(part(picture("GIF"))), user(part(picture("GIF"))))
    assert [message["content"] == NOTE for message in media.messages] == [False, True]


def test_media_in_results_are_shown_by_the_user_after_the_last_of_them():
    image, text = part(b""), {"type": "text", "text": "a"}
    results = [{"role": "tool", "content": [text, image]}, {"role": "tool", "content": "b"}]
    texts = [{"role": "tool", "content": "a"}, results[1]]
    answer = {"role": "assistant", "content": "c"}
    for after, wanted in [
        ([], [user(image)]),
        ([answer], [user(image), answer]),
        ([{"role": "user", "content": "a"}], [user(image, text)]),
    ]:
        assert Media(results + after, refusable=False).shown_by_user() == texts + wanted
