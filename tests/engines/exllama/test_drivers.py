"""The drivers, on the real ExLlama packages with the stand-in of tests/support/no_gpu."""

import asyncio
import json
import os
import subprocess
from contextlib import asynccontextmanager

import pytest

from engines.errors import Fault, OutOfMemory, StartFailed
from engines.exllama.folder import rope_settings
from engines.exllama.install import V2, V3
from engines.messages import Generation, SchemaConstraint
from tests.support.exllama import NO_GPU, exllama_python, exllama_variant
from tests.support.gateway import one_model, read_stream
from tests.support.launching import GIB, launch_of, started
from tests.support.published import source_of
from tests.support.scripted import answer, chat
from tests.support.tiny_llama import END_OF_TEXT, END_OF_TURN, tiny_llama

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]  # The first run makes an environment.

CONTEXT = 768
POISON = 1
ORIGINAL = "original_max_position_embeddings"
CLOSED = {"type": "object", "additionalProperties": False}
COLOUR = SchemaConstraint({"enum": ["red", "green"]})


class Worker:
    def __init__(self, engine, folder):
        self.engine, self.folder = engine, folder
        self.weights = tiny_llama(folder / "tiny")
        self.unused_tokens = int(engine == "exllamav3")  # at the end of the context

    @asynccontextmanager
    async def __call__(self, gpus=1, env=None, **settings):
        env = {
            "STAND_IN_CALLS": str(self.folder / "calls"),
            "STAND_IN_PASSES": str(self.folder / "passes"),
            "STAND_IN_GPUS": str(gpus),
            **(env or {}),
        }
        settings = {"context": CONTEXT} | settings
        variant = exllama_variant(self.engine, self.weights, env=env, **settings)
        self.launch = launch_of(variant, self.folder, gpus)
        async with started(self.launch) as instance:
            yield instance

    def call(self, ending):
        """The arguments of the last call whose name ends so."""
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if call["call"].endswith(ending)][-1]

    def passes(self):
        """The rows and width of each forward pass since this was last asked."""
        lines = (self.folder / "passes").read_text().splitlines()
        (self.folder / "passes").write_text("")
        return [tuple(map(int, line.split())) for line in lines]


@pytest.fixture(params=["exllamav2", "exllamav3"])
def worker(request, tmp_path):
    return Worker(request.param, tmp_path)


def greedy(prompt, max_tokens=12):
    return Generation("completion", {"prompt": prompt, "temperature": 0, "max_tokens": max_tokens})


def long_prompts():
    """They share a page and part of the next, and their answers cross onto a third."""
    shared = " ".join(map(str, range(200)))[:300]
    return [shared + (f"{n} cats, " * 30)[:205] for n in range(6)]


async def texts(instance, prompts):
    answers = await asyncio.gather(*(answer(instance, greedy(prompt)) for prompt in prompts))
    return [whole.text for whole in answers]


async def test_batching_and_shared_pages_change_no_answer(worker):
    prompts = long_prompts()
    async with worker() as instance:
        alone = [(await answer(instance, greedy(prompt))).text for prompt in prompts]
        assert len(set(alone)) == len(prompts)
        # Whether a round leaves the cache worth defragmenting depends on how its requests arrive.
        for round_ in range(100):
            was_defragmented = "cache_rotate" in (worker.folder / "calls").read_text()
            assert await texts(instance, prompts) == alone
            if was_defragmented:
                break
            await answer(instance, greedy(f"{round_} " * 100, 1))
        assert (await answer(instance, greedy(prompts[-1]))).finish.usage.cached_tokens >= 256
    assert worker.call("Generator.__init__")["max_batch_size"] == 4
    assert was_defragmented


async def test_sampler_settings_are_neutral_and_then_exactly_as_asked(worker):
    names = {
        "exllamav2": (
            "token_repetition_penalty",
            "token_frequency_penalty",
            "token_presence_penalty",
        ),
        "exllamav3": ("rep_p", "freq_p", "pres_p"),
    }[worker.engine]
    sampler = "Settings.__init__" if worker.engine == "exllamav2" else "ComboSampler.__init__"
    asked = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1}
    asked |= {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.4}
    async with worker() as instance:
        for fields, values in (({}, [1, 0, 1, 0, 1, 0, 0]), (asked, list(asked.values()))):
            await answer(instance, chat(max_tokens=2, **fields))
            settings = worker.call(sampler)
            assert [settings[name] for name in (*list(asked)[:4], *names)] == values
        # The end token that only generation_config.json names.
        ended = await answer(instance, chat(logit_bias={str(END_OF_TURN): 100}))
        assert (ended.text, ended.finish.reason, ended.finish.usage.completion_tokens) == (
            "",
            "stop",
            1,
        )


def rewrite(path, **changes):
    document = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: v for key, v in document.items() if v is not None}))


async def test_a_turn_ends_at_a_token_that_any_file_or_only_the_template_names(worker):
    (worker.weights / "generation_config.json").unlink()
    rewrite(worker.weights / "config.json", eos_token_id=[END_OF_TEXT, ord("~")])
    rewrite(worker.weights / "tokenizer_config.json", eos_token="^")
    async with worker() as instance:
        for token in (ord("~"), ord("^"), END_OF_TURN):
            ended = await answer(instance, chat(logit_bias={str(token): 100}, max_tokens=3))
            assert (ended.text, ended.finish.reason) == ("", "stop")
        bias = {str(END_OF_TURN): 100}
        held = await answer(instance, chat(constraint=COLOUR, logit_bias=bias))
        assert (json.loads(held.text) in ("red", "green"), held.finish.reason) == (True, "stop")


async def test_a_template_begins_with_the_tokenizers_first_token_and_not_the_configs(worker):
    template = "{{ bos_token }}{{ messages[0].content }}"
    rewrite(worker.weights / "tokenizer_config.json", bos_token="A", chat_template=template)
    async with worker() as instance:
        whole = await answer(instance, chat("Once", temperature=0, max_tokens=12))
        assert [whole.text] == await texts(instance, ["AOnce"])


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "openai-gpt-oss-120b"])
async def test_a_forced_call_comes_back_in_a_published_templates_markup(worker, name):
    rewrite(worker.weights / "tokenizer_config.json", chat_template=source_of(name))
    properties = {"unit": {"enum": ["C", "F"]}, "days": {"type": "integer", "enum": [3]}}
    parameters = {"properties": properties, "required": list(properties)}
    function = {"name": "f", "description": "-", "parameters": parameters}
    tool = {"type": "function", "function": function | {"parameters": CLOSED | parameters}}
    # The model is random, so it would never stop reasoning.
    never_reasons = {"reasoning_effort": "none", "logit_bias": {str(ord(" ")): 100}}
    request = chat(tools=[tool], tool_choice=tool, max_tokens=250, **never_reasons)
    async with worker(context=2048) as instance:
        whole = await answer(instance, request)
    [(called, arguments)] = whole.calls
    assert (called, whole.text, whole.finish.reason) == ("f", "", "tool_calls")
    assert json.loads(arguments) in ({"unit": unit, "days": 3} for unit in "CF")


def test_v2_reads_rope_parameters_as_it_reads_the_older_keys(tmp_path):
    scalings = [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 8.0},
        {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 512},
        {
            "rope_type": "llama3",
            "factor": 8,
            "low_freq_factor": 1,
            "high_freq_factor": 4,
            ORIGINAL: 9,
        },
        {"rope_type": "longrope", "long_factor": [2], "short_factor": [1]},
    ]
    folders = []
    for number, scaling in enumerate(scalings):
        old, new = (tiny_llama(tmp_path / f"{age}{number}", layers=1) for age in ("old", "new"))
        shared = {ORIGINAL: 1024}
        rewrite(old / "config.json", rope_theta=5e5, rope_scaling=scaling, **shared)
        parameters = scaling | {"rope_theta": 5e5}
        rewrite(new / "config.json", rope_theta=None, rope_parameters=parameters, **shared)
        folders += [old, new]
    source = (
        "import cpu_v2, json, sys, exllamav2\n"
        "for folder in sys.argv[1:]:\n"
        "    config = vars(exllamav2.ExLlamaV2Config(folder))\n"
        "    print(json.dumps({k: v for k, v in config.items() if 'file' not in k}, default=str))"
    )
    env = {**os.environ, "PYTHONPATH": str(NO_GPU), "STAND_IN_GPUS": "1"}
    lines = subprocess.check_output([exllama_python(), "-c", source, *folders], env=env)
    configs = [json.loads(line) for line in lines.splitlines()[-len(folders) :]]
    for old, new, folder in zip(configs[::2], configs[1::2], folders[1::2], strict=True):
        mended = new | rope_settings(folder)
        assert new["rotary_embedding_base"] != old["rotary_embedding_base"]
        assert {key for key in old if old[key] != mended.get(key)} <= {
            "model_dir",
            "model_config",
            "arch",
        }


async def test_a_failed_forward_pass_hangs_nothing_and_later_answers_are_right(worker):
    async with worker(env={"STAND_IN_POISON": str(POISON)}) as instance:
        [before] = await texts(instance, ["Once"])
        # In the prompt, and then in a generated token.
        in_answer = chat(logit_bias={str(POISON): 100})
        for poisoned in (greedy([POISON, 65, 66]), in_answer):
            requests = [poisoned, *[greedy("Once")] * 5]
            failure, *others = await asyncio.gather(
                *(answer(instance, request) for request in requests), return_exceptions=True
            )
            assert isinstance(failure, Fault) and "poisoned" in str(failure)
            assert all(isinstance(other, Fault) or other.text == before for other in others)
        assert await texts(instance, ["Once"]) == [before]


@pytest.mark.parametrize("env", [{}, {"STAND_IN_NO_FLASH": "1"}], ids=["paged", "unpaged"])
async def test_a_draft_model_changes_no_answer_up_to_the_end_of_the_context(worker, env):
    prompts = [*long_prompts()[:2], "Once"]
    async with worker(env=env, slots=1) as instance:
        expected = await texts(instance, prompts)
        last = await answer(instance, greedy("x" * (CONTEXT - 1), 99))
    assert (len(last.text), last.finish.reason) == (1, "length")
    draft = str(tiny_llama(worker.folder / "draft", layers=1))
    async with worker(env=env, slots=1, draft=draft, args=["--draft-tokens", "3"]) as instance:
        assert await texts(instance, prompts) == expected
        assert (await answer(instance, greedy("x" * (CONTEXT - 1), 99))).text == last.text
        constrained = await answer(instance, chat(constraint=COLOUR))
        assert json.loads(constrained.text) in ("red", "green")
    assert worker.call("Generator.__init__")["num_draft_tokens"] == 3


def repetitive(max_tokens=80, **fields):
    """Held to two letters, the model soon repeats itself, though never for long."""
    body = {"prompt": "ab" * 120, "max_tokens": max_tokens, "seed": 1, "temperature": 0}
    return Generation("completion", body | {"logit_bias": {"97": 100, "98": 100}} | fields)


async def varied_answers(instance):
    run = SchemaConstraint({"enum": ["ab" * 20, "ba" * 20]})
    requests = [
        repetitive(),
        repetitive(temperature=2, min_p=0.05),
        repetitive(frequency_penalty=0.2, repetition_penalty=1.01),
        repetitive(logprobs=2),
        repetitive(logit_bias={"97": 100}, stop=["a" * 23]),
        repetitive(99, logit_bias={"97": 100}, prompt="a" * (CONTEXT - 30)),
        chat(constraint=run, temperature=0, max_tokens=60),
    ]
    wholes = [await answer(instance, request) for request in requests]
    return [(w.text, w.finish.reason, w.finish.usage.completion_tokens) for w in wholes]


@pytest.mark.parametrize("env", [{}, {"STAND_IN_NO_FLASH": "1"}], ids=["paged", "unpaged"])
async def test_ngrams_save_passes_and_change_no_answer(worker, env):
    async with worker(env=env, speculation="off") as instance:
        expected = await varied_answers(instance)
    plain = worker.passes()
    assert expected[5] == ("a" * (room := 30 - worker.unused_tokens), "length", room)
    async with worker(env=env) as instance:
        assert await varied_answers(instance) == expected
        assert len(worker.passes()) < 0.8 * len(plain)
        crowd = await asyncio.gather(*(answer(instance, repetitive()) for _ in range(4)))
    assert {whole.text for whole in crowd} == {expected[0][0]}


async def test_nothing_is_drafted_for_new_text_nor_for_a_batch_that_holds_some(worker):
    fresh = Generation("completion", {"prompt": "Once", "max_tokens": 200, "seed": 1})
    async with worker() as instance:
        worker.passes()
        await asyncio.gather(answer(instance, fresh), answer(instance, repetitive()))
    assert {width for rows, width in worker.passes() if rows == 2} == {1}


async def test_a_full_batch_of_answers_that_may_fill_the_context_runs_at_once(worker):
    prompts = [letter * (CONTEXT - 40) for letter in "abcd"]
    async with worker() as instance:
        wholes = await asyncio.gather(*(answer(instance, greedy(p, 99)) for p in prompts))
    assert [whole.finish.usage.completion_tokens for whole in wholes] == [
        40 - worker.unused_tokens
    ] * 4
    assert max(rows for rows, _ in worker.passes()) == 4


async def test_v3_drafts_with_an_mtp_head_and_less_far_in_a_crowd(tmp_path):
    worker = Worker("exllamav3", tmp_path)
    async with worker(speculation="off") as instance:
        expected = await varied_answers(instance)
    give_an_mtp_head(worker.weights)
    async with worker() as instance:
        worker.passes()
        assert await varied_answers(instance) == expected
        await asyncio.gather(*(answer(instance, repetitive()) for _ in range(4)))
    assert worker.call("Generator.__init__")["draft_model"] == "Head"
    passes = worker.passes()
    assert (1, 5) in passes
    assert {width for rows, width in passes if rows == 4} == {2}


def give_an_mtp_head(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    header = json.dumps({"mtp.norm.weight": {"dtype": "F16", "shape": [1], "data_offsets": [0, 2]}})
    whole = len(header).to_bytes(8, "little") + header.encode() + bytes(2)
    (folder / "mtp.safetensors").write_bytes(whole)


async def test_v2_without_flash_attention_says_so_and_queues(tmp_path):
    worker = Worker("exllamav2", tmp_path)
    async with worker(env={"STAND_IN_NO_FLASH": "1"}) as instance:
        assert "one request at a time" in instance.loaded.warnings[0]
        first, second, again = await texts(instance, ["Once", "Twice", "Once"])
    assert first == again != second
    generator = worker.call("Generator.__init__")
    assert (generator["paged"], generator["max_batch_size"]) == (False, 1)


@pytest.mark.parametrize(("kv_cache", "bits"), [("q8", (8, 8)), ("q6", (8, 4)), ("q4", (4, 4))])
async def test_a_quantised_cache_is_split_over_gpus_by_their_shares(worker, kv_cache, bits):
    async with worker(gpus=2, kv_cache=kv_cache) as instance:
        assert len((await texts(instance, ["Once"]))[0]) == 12
    if worker.engine == "exllamav2":
        load = worker.call("load_autosplit")
        assert load["cache"] == f"ExLlamaV2Cache_{kv_cache.upper()}"
        reserves = [size / GIB for size in load["reserve_vram"]]
    else:
        cache = worker.call("Cache.__init__")
        assert (cache["k_bits"], cache["v_bits"]) == bits
        reserves = worker.call("Model.load")["reserve_per_device"]
    first_share = float(worker.launch.fit.options["gpu_split"].split(",")[0])
    assert reserves == pytest.approx([24 - first_share, 0.1875])


async def test_tensor_parallelism_is_given_each_gpus_share(worker):
    async with worker(gpus=2, args=["--tensor-parallel"]) as instance:
        assert len((await texts(instance, ["Once"]))[0]) == 12
    shares = [float(share) for share in worker.launch.fit.options["gpu_split"].split(",")]
    if worker.engine == "exllamav2":
        assert worker.call("load_tp")["gpu_split"] == shares
        assert worker.call("Generator.__init__")["cache"] == "ExLlamaV2Cache_TP"
    else:
        load = worker.call("Model.load")
        assert (load["tensor_p"], load["use_per_device"]) == (True, shares)


@pytest.mark.parametrize(
    ("env", "failure", "cause"),
    [
        ({"STAND_IN_FULL": "1"}, OutOfMemory, "Insufficient VRAM"),
        ({"STAND_IN_GPUS": "0"}, StartFailed, "finds no GPU"),
    ],
)
async def test_a_failed_start_names_its_cause(worker, env, failure, cause):
    with pytest.raises(failure, match=cause) as raised:
        async with worker(env=env):
            pass
    assert raised.type is failure


@pytest.mark.parametrize("release", [V2, V3], ids=lambda release: release.name)
def test_the_check_of_an_install_passes_only_with_a_gpu(release):
    def check(gpus):
        env = {**os.environ, "PYTHONPATH": str(NO_GPU), "STAND_IN_GPUS": gpus}
        source = f"import cpu_{release.name[-2:]}\n{release.check}"
        return subprocess.run([exllama_python(), "-c", source], env=env, capture_output=True)

    assert check("1").returncode == 0
    assert b"finds no GPU" in check("0").stderr


def test_a_gateway_serves_through_the_worker(worker, serve):
    variant = exllama_variant(worker.engine, worker.weights, context=CONTEXT)
    gateway = serve(one_model(solo=variant) | {"devices": {"gpu0": {"memory": "24GiB"}}})
    text, chunks = read_stream(gateway.stream(max_tokens=5, temperature=0))
    assert (len(text), chunks[-1].usage.completion_tokens) == (5, 5)
