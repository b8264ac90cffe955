"""A model whose completions can be enumerated, which gives PPO's optimum in closed form:

    π*(y|x) ∝ π_ref(y|x) · exp(w · r(x, y) / kl_coef)

Exports are evaluated with stock transformers and PEFT, independently of our forward pass.
"""

import itertools
import json
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
import yaml

TOKENS = ["<|im_end|>", "<|im_start|>", "a", "b", "c"]
EOS, START, A, B, C = range(5)
LENGTH = 3
COMPLETIONS = [
    ids
    for length in range(1, LENGTH + 1)
    for ids in itertools.product(range(len(TOKENS)), repeat=length)
    if EOS not in ids[:-1] and (ids[-1] == EOS or length == LENGTH)
]
SOURCES = ["".join(letters) for n in (3, 4, 5, 6) for letters in itertools.product("abc", repeat=n)]
TEMPLATE = (
    "{% for message in messages %}{{ message.content }}{% endfor %}"
    "<|im_end|>{% if add_generation_prompt %}<|im_start|>c{% endif %}"
)


def make_conversation(source):
    """Return messages that TEMPLATE renders as it renders `source`."""
    contents = zip(("user", "assistant", "user"), (source[0], source[1], source[2:]), strict=True)
    return [{"role": role, "content": content} for role, content in contents]


def get_texts(completions):
    return [c if isinstance(c, str) else c[0]["content"] for c in completions]


def count_a(completions, **_):
    return [text.count("a") for text in get_texts(completions)]


def count_b(completions, **_):
    return [text.count("b") for text in get_texts(completions)]


def count_c(completions, **_):
    return [text.count("c") for text in get_texts(completions)]


def all_a(completions, **_):
    return [float(text == "aaa") for text in completions]


def all_b(completions, **_):
    return [float(text == "bbb") for text in completions]


def save_model(directory):
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(TOKENS)},
        merges=[],
        unk_token=None,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>"],
        chat_template=TEMPLATE,
    )
    config = transformers.Qwen2Config(
        vocab_size=len(TOKENS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        eos_token_id=EOS,
        initializer_range=0.1,
    )
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # The final norm bounds the logits, and the optimum must lie within that bound.
    model.lm_head.weight.data *= 3
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def save_initial_adapter(directory, model):
    """Save an adapter that mimics an SFT result: a different rank, on a subset of the layers."""
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=3, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    peft.get_peft_model(base, settings).save_pretrained(directory)
    return str(directory)


def write_config(directory, model, /, rewards=("count_a", "count_b"), **sections):
    """Write a config in raw reward units, and its data. `sections` override the defaults."""
    (directory / "posts.jsonl").write_text("".join(json.dumps({"post": p}) + "\n" for p in SOURCES))
    settings = {
        "model": {"name": model},
        "data": {
            "train": "posts.jsonl",
            "source_column": "post",
            "template": "{post}",
            "eval_size": 24,
        },
        "objectives": {
            name: {"type": "python", "function": f"{__file__}:{name}", "scale": 1.0}
            for name in rewards
        },
        "lora": {"rank": 8, "alpha": 16},
        "ppo": {
            "kl_coef": 0.5,
            "learning_rate": 1e-3,
            "batch_size": 64,
            "minibatch_size": 64,
            "epochs": 1,
            "max_new_tokens": LENGTH,
            "missing_eos_penalty": 0.0,
        },
        "front": {"slots": 4, "warmup_steps": 2, "rounds": 2, "steps_per_round": 2},
    }
    for name, overrides in sections.items():
        settings[name] = (
            settings.get(name, {}) | overrides if isinstance(overrides, dict) else overrides
        )
    path = directory / "front.yaml"
    path.write_text(
        yaml.safe_dump({"output_dir": str(directory / "run")} | settings, sort_keys=False)
    )
    return path


@torch.no_grad()
def compute_exact_logprobs(model, sources, adapter=None, temperature=1.0, updates=None):
    """Return log π(y|x) for every source and completion, `[B, N]`."""
    policy = transformers.AutoModelForCausalLM.from_pretrained(model)
    for name, (lora_a_1RI, lora_b_1OR) in (updates or {}).items():
        policy.get_submodule(name).weight += lora_b_1OR[0] @ lora_a_1RI[0]
    if adapter:
        policy = peft.PeftModel.from_pretrained(policy, adapter)
    # One pass over each completion's prefix gives the distribution of all of its tokens.
    padded = [ids + (EOS,) * (LENGTH - len(ids)) for ids in COMPLETIONS]
    prefixes = sorted({ids[:-1] for ids in padded})
    prefix_index_N = torch.tensor([prefixes.index(ids[:-1]) for ids in padded])
    mask_NT = torch.arange(LENGTH) < torch.tensor([len(ids) for ids in COMPLETIONS])[:, None]
    logprobs_BN = np.zeros((len(sources), len(COMPLETIONS)))
    for length in set(map(len, sources)):
        rows = [row for row, source in enumerate(sources) if len(source) == length]
        ids = [[*map(TOKENS.index, sources[r]), EOS, START, C, *p] for r in rows for p in prefixes]
        peft_kwargs = {}
        if adapter and policy.peft_config["default"].alora_invocation_tokens:
            # A completion may repeat the invocation, which would shift the offset that PEFT finds.
            peft_kwargs = {"alora_offsets": [1 + LENGTH] * len(ids)}
        logits = policy(input_ids=torch.tensor(ids), **peft_kwargs).logits[:, -LENGTH:]
        logprobs = (logits.double() / temperature).log_softmax(dim=2).unflatten(0, (len(rows), -1))
        selected_BNT = logprobs[
            :, prefix_index_N[:, None], torch.arange(LENGTH), torch.tensor(padded)
        ]
        logprobs_BN[rows] = (selected_BNT * mask_NT).sum(dim=2)
    return logprobs_BN


def compute_kl(logprobs_BN, other_logprobs_BN):
    return float((np.exp(logprobs_BN) * (logprobs_BN - other_logprobs_BN)).sum(axis=1).mean())


class ExactEvaluator:
    """Exact quantities on a finished run's held-out examples."""

    def __init__(self, run):
        self.run = Path(run)
        self.front = json.loads((self.run / "front.json").read_text())
        self.model = yaml.safe_load((self.run / "config.yaml").read_text())["model"]["name"]
        lines = (self.run / "heldout.jsonl").read_text().splitlines()
        self.heldout_sources = [json.loads(line)["post"] for line in lines]
        self.reference_BN = compute_exact_logprobs(self.model, self.heldout_sources)
        texts = ["".join(TOKENS[i] for i in ids if i > START) for ids in COMPLETIONS]
        self.rewards_BNK = np.stack(
            [
                [
                    globals()[name](texts, post=[source] * len(texts))
                    for source in self.heldout_sources
                ]
                for name in self.front["objectives"]
            ],
            axis=2,
        ) / np.array(list(self.front["scales"].values()))

    def compute_adapter_logprobs(self, adapter):
        return compute_exact_logprobs(self.model, self.heldout_sources, self.run / adapter)

    def compute_optimal_logprobs(self, preference_K):
        logits_BN = (
            self.reference_BN + self.rewards_BNK @ list(preference_K) / self.front["kl_coef"]
        )
        return logits_BN - np.logaddexp.reduce(logits_BN, axis=1, keepdims=True)

    def compute_expected_scores(self, logprobs_BN):
        return (np.exp(logprobs_BN)[..., None] * self.rewards_BNK).sum(axis=1).mean(axis=0)

    def compute_exact_j(self, logprobs_BN):
        return self.compute_expected_scores(logprobs_BN) - self.front["kl_coef"] * compute_kl(
            logprobs_BN, self.reference_BN
        )
