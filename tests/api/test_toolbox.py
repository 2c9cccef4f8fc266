import pytest
from msgspec import Raw

from gateway.api.chat.request import Function
from gateway.api.toolbox import Toolbox

TOOLS = [
    Function("getWeatherForecast", "Tells what the sky will do in a city."),
    Function("mcp__mail__send", "Sends a message to a person.", {"properties": Raw(b'{"cc":{}}')}),
    Function("translate_text", "Puts a message into another language."),
    Function("tides", "查询潮汐"),
]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("weather forecasts", ["getWeatherForecast"]),
        ("(?i)weather.*", ["getWeatherForecast"]),
        ("message translation", ["translate_text", "mcp__mail__send"]),
        ("CC", ["mcp__mail__send"]),
        ("潮汐", ["tides"]),
        ("spreadsheet", []),
        ("", []),
    ],
)
def test_a_search_finds_the_best_tools_first(query, found):
    toolbox = Toolbox()
    for function in TOOLS:
        toolbox.offer(function, deferred=True)
    assert toolbox.search(query) == found


def test_a_search_loads_only_a_few_tools():
    toolbox = Toolbox()
    for number in range(20):
        toolbox.offer(Function(f"file_{number}"), deferred=True)
    assert toolbox.search("file 17") == ["file_17", "file_0", "file_1", "file_2", "file_3"]
