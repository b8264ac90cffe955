"""The options of `accelerate launch`, which reach a process as environment variables."""

import os

from accelerate.utils import parse_flag_from_env

from align.errors import UserError

FSDP_FLAGS = "--use_fsdp --fsdp_version 2"
UNSUPPORTED_LAUNCHERS = {
    "ACCELERATE_USE_DEEPSPEED": "use_deepspeed",
    "ACCELERATE_USE_MEGATRON_LM": "use_megatron_lm",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "use_parallelism_config",
}
# The implemented values of each option. Every value of three others is satisfied: the base is
# never saved (state_dict_type), all processes read the same weights (sync_module_states), and a
# machine's processes load one at a time (cpu_ram_efficient_loading).
FSDP_OPTIONS: dict[str, tuple[str, ...]] = {
    "fsdp_offload_params": ("false",),
    "fsdp_reshard_after_forward": ("true", "full_shard"),
    "fsdp_sharding_strategy": ("full_shard", "1"),
    "fsdp_auto_wrap_policy": ("transformer_based_wrap",),
    "fsdp_min_num_params": ("100000000", "0"),
    "fsdp_backward_prefetch": ("backward_pre",),
    "fsdp_forward_prefetch": ("false",),
    "fsdp_use_orig_params": ("true",),
    "fsdp_activation_checkpointing": ("false",),
    "fsdp_activation_checkpointing_offload": ("false",),
    "fsdp_ignored_modules": (),
    "accelerate_dynamo_backend": ("no",),
}
ALTERNATIVES = {"fsdp_activation_checkpointing": ", and set runtime.activation_checkpointing=true"}


def read_launch_option(name: str) -> str | None:
    """Return None if the option is unset. accelerate passes a config file's null as "None"."""
    value = os.environ.get(name.upper(), "")
    return None if value.lower() in ("", "none") else value


def validate_launch_options() -> None:
    for variable, option in UNSUPPORTED_LAUNCHERS.items():
        if parse_flag_from_env(variable):
            raise UserError(
                f"accelerate's {option} is not implemented. Launch without it: with {FSDP_FLAGS} "
                "to shard the base model, or with --multi_gpu to replicate it."
            )
    if not is_fsdp_requested():
        return
    if (version := read_launch_option("fsdp_version") or "1") != "2":
        raise UserError(
            f"accelerate's fsdp_version={version} is not implemented. Launch with {FSDP_FLAGS}, "
            "or set fsdp_version: 2 in accelerate's config file."
        )
    for name, supported_values in FSDP_OPTIONS.items():
        if (value := read_launch_option(name)) and value.lower() not in supported_values:
            raise UserError(
                f"accelerate's {name.removeprefix('accelerate_')}={value} is not implemented for "
                f"a sharded base model. Remove it{ALTERNATIVES.get(name, '')}."
            )


def is_fsdp_requested() -> bool:
    return parse_flag_from_env("ACCELERATE_USE_FSDP")
