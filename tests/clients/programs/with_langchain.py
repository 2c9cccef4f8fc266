"""Talks to the gateway as LangChain's guides do, and prints what happened as JSON."""

import json
import sys

import openai
import tiktoken
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langgraph.checkpoint.memory import InMemorySaver

FIRST, SECOND, WEATHER = json.loads(sys.argv[1])


def converse(model):
    calls = []

    def get_weather(city: str) -> str:
        """Tells the weather in a city."""
        calls.append(city)
        return WEATHER[city]

    agent = create_agent(model, [get_weather], checkpointer=InMemorySaver())
    thread = {"configurable": {"thread_id": "1"}}
    first = agent.invoke({"messages": FIRST}, thread)["messages"][-1].text
    chunks = agent.stream({"messages": SECOND}, thread, stream_mode="messages")
    second = "".join(chunk.text for chunk, _ in chunks if chunk.type != "tool")
    return {"calls": calls, "answers": [first, second]}


def embed():
    # tiktoken would download OpenAI's vocabulary. Ids from any other do as well here.
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    tiktoken.registry.ENCODINGS["cl100k_base"] = encoding
    try:
        by_default = OpenAIEmbeddings(model="emb").embed_query(FIRST)
    except openai.BadRequestError as refusal:
        by_default = refusal.message
    as_text = OpenAIEmbeddings(model="emb", check_embedding_ctx_length=False).embed_query(FIRST)
    return {"default": by_default, "text": as_text}


WAYS = {
    "chat": lambda: converse(ChatOpenAI(model="m")),
    "responses": lambda: converse(ChatOpenAI(model="m", use_responses_api=True)),
    "messages": lambda: converse(ChatAnthropic(model="m")),
    "ollama": lambda: converse(ChatOllama(model="m", reasoning=True, validate_model_on_init=True)),
    "embeddings": embed,
}
print(json.dumps(WAYS[sys.argv[2]]()))
