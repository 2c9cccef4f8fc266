"""What the parity tests ask. Schemas allow few values, so that a tiny model soon finishes."""

from typing import Literal

from pydantic import BaseModel

STORY = "Tell me a long story about a cat."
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
