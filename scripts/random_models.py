"""Models with random weights, in the architectures of the real recipes, for tests and benchmarks.

Nothing is downloaded: each tokenizer is a byte-level BPE, trained here on the quickstart's posts.
"""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from align.recipe import RECIPE_DIRECTORY

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _make_decoder_sizes(
    layers: int, width: int, mlp_width: int, heads: int, kv_heads: int, vocab: int
) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
    }


POLICIES = {
    "qwen2.5-0.5b": ("qwen2", _make_decoder_sizes(24, 896, 4864, 14, 2, 151_936)),
    "smollm2-135m": ("llama", _make_decoder_sizes(30, 576, 1536, 9, 3, 49_152)),
    "llama-1b": ("llama", _make_decoder_sizes(16, 2048, 8192, 32, 8, 128_256)),
    "qwen3-8b": (
        "qwen3",
        _make_decoder_sizes(36, 4096, 12_288, 32, 8, 151_936) | {"tie_word_embeddings": False},
    ),
    # Four layers at half the width of Qwen3.5-0.8B and LFM2-350M, with their heads' share.
    "qwen3.5-small": (
        "qwen3_5_text",
        _make_decoder_sizes(4, 512, 1792, 4, 1, 20_480)
        | {"linear_num_key_heads": 8, "linear_num_value_heads": 8},
    ),
    "lfm2-small": (
        "lfm2",
        _make_decoder_sizes(4, 512, 3328, 8, 4, 8192)
        | {"layer_types": ["conv", "conv", "full_attention", "conv"]},
    ),
    "smollm2-small": ("llama", _make_decoder_sizes(4, 576, 1536, 9, 3, 6656)),
    "tiny": ("qwen2", _make_decoder_sizes(2, 24, 40, 6, 2, 400)),
}


def read_sample_sources() -> list[str]:
    lines = (RECIPE_DIRECTORY / "quickstart_posts.jsonl").read_bytes().splitlines()
    return [json.loads(line)["post"] for line in lines]


@cache
def _train_bpe(vocab_size: int, special_tokens: tuple[str, ...]) -> dict[str, Any]:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(special_tokens),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(read_sample_sources(), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


def _train_padded_bpe(vocab_size: int, special_tokens: Sequence[str]) -> dict[str, Any]:
    """Pad the vocabulary to `vocab_size` with tokens that each decode to one word."""
    bpe = _train_bpe(vocab_size, tuple(special_tokens))
    vocab = dict(bpe["vocab"])
    words = [word for word in vocab if word.startswith("Ġ") and len(word) > 3]
    for index in range(len(vocab), vocab_size):
        suffix, word_index = divmod(index, len(words))
        vocab[f"{words[word_index]}{suffix}"] = index
    return {"vocab": vocab, "merges": bpe["merges"]}


def make_model(auto_class: Any, config: Any) -> Any:
    if config.dtype != torch.bfloat16:
        return auto_class.from_config(config)
    # Initializing once, in float32, is several times as fast as a bfloat16 constructor.
    with torch.device("meta"):
        model = auto_class.from_config(config, dtype=torch.float32)
    model.to_empty(device="cpu").init_weights()
    return model.bfloat16()


def save_model(directory: Path, auto_class: Any, config: Any, tokenizer: Any, seed: int = 0) -> str:
    torch.manual_seed(seed)
    make_model(auto_class, config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def make_chat_tokenizer(vocab_size: int) -> Any:
    return transformers.Qwen2Tokenizer(
        **_train_padded_bpe(vocab_size, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]),
        eos_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>"],
        chat_template=CHATML,
    )


def save_policy(directory: Path, shape: str, family: str | None = None, **overrides: Any) -> str:
    default_family, sizes = POLICIES[shape]
    tokenizer = make_chat_tokenizer(sizes["vocab_size"])
    token_ids = {"eos_token_id": [2, 0], "bos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        family or default_family, **sizes | token_ids | overrides
    )
    return save_model(directory, transformers.AutoModelForCausalLM, config, tokenizer)


def save_gpt2_reward(directory: Path, tiny: bool = False, **overrides: Any) -> str:
    """The architecture of Tristan/gpt2_reward_summarization: GPT-2 small, with no pad id."""
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 350} if tiny else {}
    config = transformers.AutoConfig.for_model(
        "gpt2", num_labels=1, bos_token_id=0, eos_token_id=0, **sizes | overrides
    )
    tokenizer = transformers.GPT2Tokenizer(**_train_bpe(config.vocab_size, ("<|endoftext|>",)))
    return save_model(directory, transformers.AutoModelForSequenceClassification, config, tokenizer)


def save_bart_reward(directory: Path, tiny: bool = False, **overrides: Any) -> str:
    """The architecture of CogComp/bart-faithful-summary-detector: BART base, with two labels."""
    layers, width, heads, vocab = (1, 16, 2, 330) if tiny else (6, 768, 12, 50_265)
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    config = transformers.AutoConfig.for_model(
        "bart",
        d_model=width,
        vocab_size=vocab,
        id2label={0: "HALLUCINATED", 1: "FAITHFUL"},
        init_std=0.3 if tiny else 0.02,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
        **overrides,
    )
    tokenizer = make_roberta_tokenizer(vocab)
    return save_model(directory, transformers.AutoModelForSequenceClassification, config, tokenizer)


def make_roberta_tokenizer(vocab_size: int) -> Any:
    return transformers.RobertaTokenizer(
        **_train_bpe(vocab_size, ("<s>", "<pad>", "</s>", "<unk>", "<mask>"))
    )
