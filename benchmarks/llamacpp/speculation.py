"""Gearshift with `speculation: auto` beside `off`, on SmolLM2-1.7B.

python -m benchmarks.llamacpp.speculation
"""

import colorsys
import heapq
import tempfile
import textwrap
from pathlib import Path
from statistics import median

from benchmarks.llamacpp import servers
from benchmarks.llamacpp.traffic import ask, crowd, in_turns, ratio, rewrite, story
from benchmarks.targets import Targets

REWRITES = (
    rewrite(colorsys.rgb_to_hsv, "maxc", "brightest"),
    rewrite(heapq._siftdown, "newitem", "entry"),
    rewrite(textwrap.indent, "predicate", "wanted"),
)
PROSE_ROUNDS, CROWD_ROUNDS, USERS = 5, 3, 4


def main():
    servers.use_dev_cache()
    weights, targets = servers.gguf("1.7B"), Targets()
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.gearshift(Path(folder, "auto"), weights) as auto,
        servers.gearshift(Path(folder, "off"), weights, speculation="off") as off,
    ):
        urls = {"auto": auto, "off": off}
        rewrites = in_turns(
            urls, len(REWRITES), lambda c, url, n: ask(c, url, REWRITES[n], 300, temperature=0)
        )
        prose = in_turns(
            urls, PROSE_ROUNDS, lambda c, url, n: ask(c, url, story(n), 96, temperature=0.8)
        )
        crowds = in_turns(urls, CROWD_ROUNDS, _together)

    for title, found, least in (("rewriting a file", rewrites, 1.5), ("prose", prose, 0.95)):
        speeds = [[answer.writing for answer in found[name]] for name in urls]
        same = sum(a.text == b.text for a, b in zip(*found.values(), strict=True))
        each = ", ".join(f"{a / b:.2f}" for a, b in zip(*speeds, strict=True))
        print(
            f"{title}: {median(speeds[0]):.1f} against {median(speeds[1]):.1f} tokens a second "
            f"({each}); the same text in {same} of {len(speeds[0])}"
        )
        targets.at_least(title, ratio(*speeds), least)
    targets.at_least(f"{USERS} users, one of them rewriting", ratio(*crowds.values()), 0.95)
    targets.exit()


def _together(client, url, number):
    prompts = [REWRITES[number], *(story(10 * number + user) for user in range(1, USERS))]
    return crowd(client, url, prompts, 32, temperature=0.8)


if __name__ == "__main__":
    main()
