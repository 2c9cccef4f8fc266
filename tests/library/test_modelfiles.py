"""What a Modelfile says beyond its parameters: TEMPLATE, MESSAGE and ADAPTER."""

import subprocess
from pathlib import Path

import httpx
import pytest

from engines.llamacpp.convert import lora_as_gguf
from engines.progress import Progress
from engines.templates.jinja import compile_template
from engines.weights import locate
from gateway.library.ollama_template import TurnTemplate
from tests.support import made_up, ollama, real
from tests.support.library import in_ollama_store, library_of
from tests.support.lora import noisy_adapter

CHATML = (
    "{{ if .System }}<|im_start|>system\n{{ .System }}<|im_end|>\n{{ end }}"
    "{{ if .Prompt }}<|im_start|>user\n{{ .Prompt }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n{{ .Response }}<|im_end|>\n"
)
CHAT = [
    {"role": role, "content": text}
    for role, text in zip(
        ("system", "user", "assistant", "user", "user"), ("S", "a", "b", "c", "d"), strict=True
    )
]
PROMPTS = {
    "[INST] <<SYS>>{{ .System }}<</SYS>>\n\n{{ .Prompt }} [/INST]": (
        "[INST] <<SYS>>S<</SYS>>\n\na [/INST]b[INST] <<SYS>><</SYS>>\n\nc\n\nd [/INST]"
    ),
    "{{- if .System }}\n{{ .System }}\n{{- else -}} ! {{- end }} Q:{{.Prompt}} A:{{.Response}}.": (
        "\nS Q:a A:b.! Q:c\n\nd A:"
    ),
    '{{ if and .System .Prompt }}é{{ end }}"{% OPEN \\{{ .Prompt }}{{/* note */}}>': (
        'é"{% OPEN \\a>b"{% OPEN \\c\n\nd>'
    ),
    "{{ .Prompt }}={{ if not .System }}({{ .Response }}){{ end }};": "a=;c\n\nd=(",
}


@pytest.mark.parametrize("source", PROMPTS, ids=range(len(PROMPTS)))
def test_a_template_is_filled_for_each_turn_and_cut_at_the_answer(source):
    template = compile_template(TurnTemplate.parse(source).jinja)
    assert template.render(messages=CHAT, add_generation_prompt=True) == PROMPTS[source]


@pytest.mark.parametrize(
    ("own", "stored", "outcome"),
    [
        ("", CHATML, "stored"),
        ("<|im_start|><|im_end|>{{ tools }}", CHATML, "own"),
        ("<|im_start|><|im_end|>", CHATML.replace("user\n", "user\nIn French: "), "stored"),
        ("<|im_start|><|im_end|>", "{{ .Prompt }}", "own"),
        ("<|im_start|><|im_end|>", "{{ range .Messages }}{{ .Content }}{{ end }}", "own"),
        ("", "{{ range .Messages }}{{ .Content }}{{ end }}", "noted"),
        ("", "{{ if .System }}{{ .Prompt }}", "noted"),
    ],
    ids=["only", "restated", "instruction", "placeholder", "program", "missed", "unclosed"],
)
def test_a_stored_template_is_used_where_it_matters(tmp_path, own, stored, outcome):
    general = {"tokenizer.chat_template": own} if own else {}
    weights = made_up.gguf(tmp_path / "x.gguf", made_up.TINY, general=general)
    in_ollama_store(tmp_path / "o", "host/ann/t/latest", model=weights, template=stored)

    [model] = library_of(tmp_path / "o").models.values()

    [variant] = model.config.variants.values()
    assert bool(variant.chat_template) == (outcome == "stored")
    assert bool(model.notes) == (outcome == "noted")
    if variant.chat_template:
        assert Path(variant.chat_template).read_text() == TurnTemplate.parse(stored).jinja


@pytest.mark.full
def test_a_modelfile_answers_as_on_a_real_ollama(tmp_path, serve):
    adapter = locate(str(noisy_adapter(tmp_path / "lora")))
    adapter = lora_as_gguf(adapter, locate(str(real.smol_folder())), Progress())
    plain = f'FROM {real.smol_gguf()}\nPARAMETER num_ctx 512\nTEMPLATE """{CHATML}"""\nSYSTEM Hm.\n'
    modelfiles = {
        "plain": plain,
        "template": plain.replace("user\n", 'user\nIn "French", s\'il vous plaît: '),
        "messages": f"{plain}MESSAGE user Name a fruit.\nMESSAGE assistant PEAR!\n",
        "adapter": f"{plain}ADAPTER {adapter}\n",
    }

    def answers(client):
        options = {"temperature": 0, "num_predict": 3, "repeat_penalty": 1, "num_thread": 1}
        said = ["Name a colour.", "Red.", "What is the capital of France?"]
        messages = [
            {"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(said)
        ]
        body = {"messages": messages, "stream": False, "options": options, "keep_alive": 0}
        replies = {n: client.post("/api/chat", json=body | {"model": n}).json() for n in modelfiles}
        return {n: (r["prompt_eval_count"], r["message"]["content"]) for n, r in replies.items()}

    with ollama.running_ollama(tmp_path, 512) as url, httpx.Client(base_url=url, timeout=120) as c:
        for name, text in modelfiles.items():
            (tmp_path / "Modelfile").write_text(text)
            create = [ollama.program(), "create", name]
            subprocess.run(create, cwd=tmp_path, env=ollama.environment(tmp_path, url), check=True)
        theirs = answers(c)
    ours = answers(serve(args=["--models-dir", tmp_path / ".ollama"]).http)

    for each in (ours, theirs):  # Noise leaves no token far enough ahead for two builds to agree.
        count, text = each.pop("adapter")
        assert count == each["plain"][0] and text != each["plain"][1]
    assert ours == theirs and len(set(ours.values())) == 3
