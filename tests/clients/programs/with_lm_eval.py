"""Scores three tiny tasks with lm-eval's `local-completions`, and prints every response."""

import json
import os
import sys
from pathlib import Path

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a naïve 🦙"], 0),
    ("Two and two make", ["seven", "four", "blue"], 1),
    ("The opposite of hot is", ["green", "loud", "cold"], 2),
    ("A week has seven", ["days", "wheels", "oceans"], 0),
]

data = Path(os.environ["HOME"]) / "questions.jsonl"
rows = (dict(zip(("text", "choices", "right"), each, strict=True)) for each in QUESTIONS)
data.write_text("".join(json.dumps(row) + "\n" for row in rows))
local = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(data)}, "test_split": "train"}
tasks = [
    {
        "task": "choose",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    },
    {
        "task": "perplexity",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "word_perplexity"}],
    },
    {
        "task": "write",
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": " {{choices[right]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6},
        "metric_list": [{"metric": "exact_match"}],
    },
]
outcome = simple_evaluate(
    model="local-completions",
    model_args={
        "model": "m",
        "base_url": f"{os.environ['OPENAI_BASE_URL']}/completions",
        "tokenizer": sys.argv[1],
        "max_retries": 1,
    },
    batch_size=2,
    tasks=[local | task for task in tasks],
    task_manager=TaskManager(include_defaults=False),
    bootstrap_iters=0,
)
responses = {task: [each["resps"] for each in found] for task, found in outcome["samples"].items()}
print(json.dumps({"scores": outcome["results"], "responses": responses}, default=float))
