"""A tiny model with random weights, of any causal architecture that transformers ships."""

from pathlib import Path
from typing import Any

import torch
import transformers

from align.models.loader import get_auto_class
from scripts.random_models import make_chat_tokenizer

LAYER_COUNT = 4
VOCAB_SIZE = 400
WINDOW = 8
MAX_PARAMETERS = 30_000_000
# Each value, with the names that configs have for it.
SIZES = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len original_max_position_embeddings",
    64: "hidden_size n_embd n_embed d_model emb_dim embedding_size embedding_dim embed_dim "
    "word_embed_proj_dim lru_width out_hidden_size attention_hidden_size",
    48: "intermediate_size n_inner ffn_dim ffn_hidden_size d_ff dff decoder_ffn_dim "
    "encoder_ffn_dim intermediate_size_mlp shared_intermediate_size dense_intermediate_size "
    "prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank mamba_head_dim mamba_d_head",
    16: "head_dim global_head_dim v_head_dim qk_head_dim kv_channels attention_head_dim d_head "
    "linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input "
    "mamba_chunk_size chunk_size index_head_dim swa_head_dim",
    WINDOW: "sliding_window window_size attention_chunk_size attention_window_size "
    "sliding_window_size qk_rope_head_dim qk_nope_head_dim "
    "rotary_dim state_size mamba_d_state ssm_state_size "
    "laurel_rank",
    LAYER_COUNT: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_decoder_layers num_encoder_layers num_blocks "
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads index_n_heads "
    "swa_num_attention_heads",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts "
    "linear_num_key_heads swa_num_key_value_heads depth",
    1: "n_group n_groups topk_group mamba_n_groups first_k_dense_replace num_dense_layers",
}
VALUES = {name: value for value, names in SIZES.items() for name in names.split()}
TOKEN_IDS = {"eos_token_id": 2, "bos_token_id": 1, "pad_token_id": 0}
# Settings that the table above leaves inconsistent, or whose default omits a kind of layer.
OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 32},
    "ministral": {"head_dim": 16},
    "mistral": {"sliding_window": WINDOW},
    "nemotron": {"num_key_value_heads": 2},
    "phi3": {"sliding_window": WINDOW},
    "qwen2_5_vl_text": {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def make_tiny_settings(config: Any) -> dict[str, Any]:
    """Return the constructor arguments that shrink `config` and its sub-configs."""
    defaults = config.to_dict()
    settings: dict[str, Any] = {k: v for k, v in VALUES.items() if type(defaults.get(k)) is int}
    layer_count = getattr(config, "num_hidden_layers", 0)
    for name, value in defaults.items():
        if name in config.sub_configs and value:
            settings[name] = make_tiny_settings(getattr(config, name))
            settings[name]["model_type"] = value.get("model_type")
        elif isinstance(value, list) and len(value) == layer_count > LAYER_COUNT:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            settings[name] = [VALUES.get(name, kind) for kind in kinds * LAYER_COUNT][:LAYER_COUNT]
        elif name in TOKEN_IDS:
            settings[name] = TOKEN_IDS[name]
        elif name == "is_decoder":
            settings[name] = True
    if "kv_lora_rank" in settings:  # latent attention has a key for each head
        settings |= {"num_key_value_heads": 4, "head_dim": 8}
    return settings | OVERRIDES.get(config.model_type, {})


def save_tiny_architecture(directory: Path, model_type: str, **overrides: Any) -> str:
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**make_tiny_settings(config_class()) | overrides)
    auto_class = get_auto_class(config)
    with torch.device("meta"):
        if (count := auto_class.from_config(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"the config still has {count} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for parameter in model.parameters():  # default weights are too small for a mask to matter
        parameter.add_(torch.randn_like(parameter), alpha=0.05)
    model(input_ids=torch.full((1, 12), 20), use_cache=False)  # raises if the sizes do not fit
    model.save_pretrained(directory)
    make_chat_tokenizer(VOCAB_SIZE).save_pretrained(directory)
    return str(directory)
