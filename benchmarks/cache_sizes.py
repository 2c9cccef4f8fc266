"""Our cache sizes against vLLM's and ExLlamaV3's own, for a folder of config.json files.

Run with `python -m benchmarks.cache_sizes FOLDER`. It needs the engines that `make test-full`
builds, and no GPU or weights. Each figure is for one request, on an H100 with memory to spare.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.targets import Targets
from engines.exllama.buffers import ExLlamaBuffers
from engines.sizing import MIB, Rung
from tests.support.configs import outline
from tests.support.engine_sizes import H100, ask_exllama, ask_vllm, vllm_launch


def main(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        launches = {}
        for file in sorted(folder.glob("*.json")):
            config = json.loads(file.read_text())
            for part in (config, config.get("text_config", {})):
                part.pop("auto_map", None)  # It names code that is not here.
            info = outline(place := Path(scratch, file.stem), config)
            launches[file.stem] = vllm_launch(place, info, H100, free_gib=10_000, slots=1)
        by_vllm = ask_vllm(launches.values())
        plans = [
            (
                each.files.weights,
                ExLlamaBuffers(info=each.info, rung=Rung(each.fit.context, 1, "fp16"), v3=True),
            )
            for each in launches.values()
        ]
        by_exllama = ask_exllama(plans)

    ratios: dict[str, list[float]] = {"vLLM": [], "ExLlamaV3": []}
    print(f"{'':<52}{'context':>8}{'vLLM: MiB, and ours over its':>32}{'ExLlamaV3':>22}")
    rows = zip(launches.items(), by_vllm, plans, by_exllama, strict=True)
    for (name, launch), vllm, (_, buffers), exllama in rows:
        pairs = {
            "vLLM": (launch.fit.request_kv_bytes, vllm.get("least_bytes")),
            "ExLlamaV3": (buffers.kv_bytes, exllama.get("cache_bytes")),
        }
        line = f"{name:<52}{launch.fit.context:>8,}{'':>10}"
        for engine, (ours, its) in pairs.items():
            line += f"{ours / MIB:>13,.0f}{f'{ours / its:.3f}' if its else 'not run':>9}"
            ratios[engine] += [ours / its] if its and not launch.info.unknown else []
        print(line, f"  a bound: {', '.join(launch.info.unknown)}" * bool(launch.info.unknown))

    targets = Targets()
    for engine, found in ratios.items():
        print(f"{engine}, in the {len(found)} models that it runs and that are understood:")
        targets.at_least("the lowest ratio", min(found), 1, ".3f")
        targets.at_most("the highest ratio", max(found), 1.1, ".3f")
    targets.exit()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
