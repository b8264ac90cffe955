"""Runs of the tiny model on real sentences, with rewards that count letters."""

import json

import peft
import torch
import transformers
import yaml

from align.cli import main
from scripts.random_models import read_sample_sources

SOURCES = [
    source[: 40 + 3 * (index % 30)] for index, source in enumerate(read_sample_sources()[:80])
]
TEMPLATE = "Summarize: {post}"


def make_letter_counter(letter):
    return lambda completions, **_: [text.count(letter) for text in completions]


count_e = make_letter_counter("e")
count_t = make_letter_counter("t")
count_a = make_letter_counter("a")


def penalize_letter_e(completions, **_):
    return [-count for count in count_e(completions)]


def write_config(directory, model, route="grid", scope="all", rewards=("count_e", "count_t")):
    rows = ({"post": source, "summary": source[:30]} for source in SOURCES)
    (directory / "posts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    columns = {"source_column": "post", "reference_column": "summary", "template": TEMPLATE}
    sizes = {"batch_size": 32, "minibatch_size": 32, "calibration_size": 32, "max_new_tokens": 10}
    settings = {
        "output_dir": str(directory / "run"),
        "model": {"name": model},
        "data": {"train": "posts.jsonl", "eval_size": 24, **columns},
        "objectives": {
            n: {"type": "python", "function": f"tests.letter_count_task:{n}"} for n in rewards
        },
        "lora": {"rank": 4, "alpha": 8, "scope": scope},
        "ppo": sizes
        | {"learning_rate": 1e-2, "epochs": 2, "kl_coef": 0.01, "missing_eos_penalty": 0},
        "front": {"route": route, "warmup_steps": 1, "rounds": 2, "steps_per_round": 4},
    }
    settings["front"]["slots"] = 4 if len(rewards) == 2 else 6
    (directory / "front.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    return directory / "front.yaml"


def run_training(directory, *settings):
    assert main(["train", str(write_config(directory, *settings))]) == 0
    return directory / "run"


@torch.no_grad()
def generate_with_peft(adapter, sources, max_new_tokens=10):
    """Return an export's greedy completions from stock PEFT, independently of our code."""
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    completions = []
    for source in sources:
        messages = [{"role": "user", "content": TEMPLATE.format(post=source)}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=max_new_tokens)
        completions.append(
            tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        )
    return completions
