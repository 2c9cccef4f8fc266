"""Talks to the gateway as the OpenAI Agents SDK's guides do, and prints what happened as JSON."""

import asyncio
import json
import sys
from typing import Literal

from agents import Agent, Runner, function_tool
from pydantic import BaseModel

FIRST, SECOND, WEATHER = json.loads(sys.argv[1])

calls = []


class Report(BaseModel):
    weather: Literal["raining", "sunny", "snowing"]


@function_tool
def get_weather(city: str) -> str:
    """Tells the weather in a city."""
    calls.append(city)
    return WEATHER[city]


async def converse(way):
    output_type = Report if way == "output_type" else None
    agent = Agent(name="Forecaster", model="m", tools=[get_weather], output_type=output_type)
    first = await Runner.run(agent, FIRST)
    if way == "previous_response_id":
        second = Runner.run_streamed(agent, SECOND, previous_response_id=first.last_response_id)
    else:
        history = [*first.to_input_list(), {"role": "user", "content": SECOND}]
        second = Runner.run_streamed(agent, history)
    async for _ in second.stream_events():
        pass
    return {"calls": calls, "answers": [str(first.final_output), str(second.final_output)]}


print(json.dumps(asyncio.run(converse(sys.argv[2]))))
