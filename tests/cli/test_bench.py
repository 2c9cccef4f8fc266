import json
import os
import subprocess

import yaml

from gateway.bench.results import Measured, Point, crossovers
from tests.support.gateway import GEARSHIFT, one_model, sim_variant


def measured(name, speeds):
    fixed = {"prompt_tokens": 9, "counted_prompt_tokens": 9, "spread": 0, "first_token_seconds": 1}
    points = [Point(concurrency=n, tokens_per_second=s, **fixed) for n, s in speeds.items()]
    return Measured(model="m", variant=name, engine="e", points=points)


def test_a_lead_is_only_claimed_over_a_rival():
    solo = measured("solo", {1: 9, 2: 9, 4: 9, 8: 9, 16: 9})
    batch = measured("batch", {1: 4, 2: 8, 4: 16, 8: 32})

    assert [(c.variant, c.concurrency) for c in crossovers([solo, batch])] == [
        ("solo", 1),
        ("batch", 4),
    ]
    assert list(crossovers([solo])) == []


def test_bench_reports_each_variant_and_the_server_routes_by_it(tmp_path, serve):
    config = one_model(
        **{"<b>batch": sim_variant(sim={"speed": {1: 20, 8: 800}, "context": 100})},
        solo=sim_variant(sim={"speed": {1: 100, 8: 100}}),
        broken=sim_variant(sim={"fail_start": "error: no such tensor"}),
    )
    (tmp_path / "bench.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    flags = "--concurrency 1,8 --prompt-tokens 8,200 --output-tokens 12 --repeats 2 --output out"
    done = subprocess.run(
        [*GEARSHIFT, "bench", "--config", "bench.yaml", *flags.split()],
        cwd=tmp_path,
        env=os.environ | {"GEARSHIFT_STATE_DIR": str(tmp_path / "state"), "COLUMNS": "200"},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr
    assert "solo is fastest at 1 at once, then <b>batch from 8 at once" in done.stdout
    batch, solo, broken = json.loads((tmp_path / "out/bench.json").read_text())["variants"]
    assert [len(each["points"]) for each in (batch, solo, broken)] == [2, 4, 0]
    assert batch["notes"] == ["Prompts of 200 tokens are too long for it."]
    assert "no such tensor" in broken["notes"][0]
    page = (tmp_path / "out/bench.html").read_text()
    assert page.count("<svg") == 4
    assert "&lt;b&gt;batch" in page

    gateway = serve(config)
    assert gateway.chat().headers["x-gearshift-variant"] == "solo"
    assert gateway.variant("<b>batch")["samples"] > 0
