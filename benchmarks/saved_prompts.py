"""A conversation's next turn after a real llama-server was swapped out, with saving on and off."""

import argparse
import time
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.targets import Targets
from tests.support import real
from tests.support.gateway import Gateway, one_model, running_gateway


def turn(gateway: Gateway, messages: list[dict[str, str]]) -> tuple[float, float]:
    """Its seconds, and the share of its prompt that was cached."""
    messages.append({"role": "user", "content": "Go on."})
    began = time.monotonic()
    body = {"model": "m", "messages": messages, "max_tokens": 1, "temperature": 0}
    answer = gateway.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    seconds, usage = time.monotonic() - began, answer["usage"]
    messages.append(answer["choices"][0]["message"])
    return seconds, usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]


def swaps(program: str, limit: str, sentences: int, rounds: int) -> list[float]:
    """The medians of the stop's seconds, the next turn's with its start, and the share cached."""
    variant = real.llamacpp_variant(executable=program, context=4096)
    config = one_model({"max_saved_prompt_bytes": limit}, v=variant)
    story = " ".join(f"Heron {number} stood in the river." for number in range(sentences))
    messages, results = [{"role": "system", "content": story}], []
    with TemporaryDirectory() as folder, running_gateway(folder, config) as gateway:
        turn(gateway, messages)
        for _ in range(rounds):
            began = time.monotonic()
            gateway.http.post("/admin/unload", json={"model": "m"}).raise_for_status()
            results.append((time.monotonic() - began, *turn(gateway, messages)))
    return [median(column) for column in zip(*results, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuned", action="store_true", help="in place of conda-forge's build")
    parser.add_argument("--sentences", type=int, default=150, help="of about ten tokens")
    parser.add_argument("--rounds", type=int, default=3)
    options, targets = parser.parse_args(), Targets()
    program = str(real.native_llama_server() if options.tuned else real.llama_server())
    on, off = (swaps(program, limit, options.sentences, options.rounds) for limit in ("8GiB", "0"))
    for name, (stop_seconds, turn_seconds, cached) in {"on": on, "off": off}.items():
        print(
            f"Saving {name}: stop {stop_seconds:.2f} s, next turn {turn_seconds:.2f} s, "
            f"{cached:.1%} cached"
        )
    targets.at_most("prompt read again", 1 - on[2], 0.10, ".1%")
    targets.at_most("stop and next turn, on over off", sum(on[:2]) / sum(off[:2]), 1.0)
    targets.exit()


if __name__ == "__main__":
    main()
