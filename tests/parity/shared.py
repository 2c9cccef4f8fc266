"""What the parity tests ask. Schemas allow few values, so that a tiny model soon finishes."""

from typing import Literal

from pydantic import BaseModel

# Tests compare greedy answers, and llama.cpp's logits move by a nat or so with how much of the
# prompt was cached. This opening is dictated, so each of its tokens wins by far more than that.
STORY = "Write a long story that starts with: Once upon a time, there was a cat."
WEATHER = "What is the weather in Paris?"
TOO_LONG = "cat " * 3000
NAMES = ["get_time", "get_weather"]  # The same in every dialect, so that the prompt is cached.
CITIES = ("Paris", "Oslo")
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": list(CITIES)}},
    "required": ["city"],
    "additionalProperties": False,
}


class Place(BaseModel):
    city: Literal["Paris", "Oslo"]


def user(text):
    return [{"role": "user", "content": text}]
