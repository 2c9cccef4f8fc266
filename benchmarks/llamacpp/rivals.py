"""Gearshift with no flags, beside Ollama and beside a native llama-server with its best flags.

python -m benchmarks.llamacpp.rivals [--rounds 5]
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.llamacpp import servers
from benchmarks.llamacpp.traffic import ask, crowd, in_turns, ratio, story
from benchmarks.targets import Targets

# Which is best depends on the processor, so both run, and the faster counts.
NATIVE_FLAGS = ("-fa on -np 1", "-fa off -np 1")
PROMPT_WORDS, OUTPUT_TOKENS, USERS = 500, 64, 4
SAMPLING = {"temperature": 0.8}


def alone(client, url, number):
    return ask(client, url, story(number, PROMPT_WORDS), OUTPUT_TOKENS, **SAMPLING)


def together(client, url, number):
    prompts = [story(100 + USERS * number + user) for user in range(USERS)]
    return crowd(client, url, prompts, OUTPUT_TOKENS // 2, **SAMPLING)


def compare(weights, rounds, targets):
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        folder = Path(temporary)
        contestants = {
            "Gearshift": servers.gearshift(folder / "gearshift", weights),
            "Ollama": servers.ollama(folder / "ollama", weights),
        }
        for number, flags in enumerate(NATIVE_FLAGS):
            native = servers.llama_server(folder / str(number), weights, flags)
            contestants[f"llama-server {flags}"] = native
        urls = {name: stack.enter_context(server) for name, server in contestants.items()}
        answers = in_turns(urls, rounds, alone)
        crowds = in_turns({name: urls[name] for name in ("Gearshift", "Ollama")}, rounds, together)

    reads = {name: [each.reading for each in found] for name, found in answers.items()}
    writes = {name: [each.writing for each in found] for name, found in answers.items()}
    for name in urls:
        figures = f"reads {median(reads[name]):.0f}, writes {median(writes[name]):.1f}"
        in_all = f", {median(crowds[name]):.1f} for {USERS} users" if name in crowds else ""
        print(f"  {name}: {figures}{in_all} tokens a second")
    writing = {name: ratio(writes["Gearshift"], writes[name]) for name in list(urls)[1:]}
    fastest = min(writing, key=writing.get)
    print(f"  Writing, over Ollama's: {writing['Ollama']:.2f}")
    targets.at_least(f"writing, over that of {fastest}", writing[fastest], 0.95)
    targets.at_least("reading, over Ollama's", ratio(reads["Gearshift"], reads["Ollama"]), 1.2)
    targets.at_least(f"{USERS} users, over Ollama", ratio(*crowds.values()), 1.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, targets = parser.parse_args().rounds, Targets()
    servers.use_dev_cache()
    for precision in ("q8_0", "Q4_K_M"):
        print(f"SmolLM2-360M at {precision}")
        compare(servers.gguf("360M", precision), rounds, targets)
    targets.exit()


if __name__ == "__main__":
    main()
