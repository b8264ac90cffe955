"""An export's tokenizer, whose chat template defaults to the run's variables and system prompt."""

import copy
import json
import shutil
from pathlib import Path

from transformers.utils import cached_file

from align.config.schema import DataConfig, ModelConfig
from align.data.prompts import PromptEncoder, build_messages
from align.errors import UserError
from align.utils.loading import load_tokenizer
from align.utils.templates import fill_template, get_field_names
from reward_models.messages import SYSTEM_ROLES

PROCESSOR_NAMES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
PROBE_TEXT = "On 12 May, Zoë's bus wasn't late.\n\nIt cost $3.50."


def save_tokenizer(directory: Path, prompt_encoder: PromptEncoder) -> None:
    """Save the tokenizer, and verify that it encodes a prompt as the run does."""
    tokenizer = copy.deepcopy(prompt_encoder.tokenizer)
    if renderer := prompt_encoder.renderer:
        tokenizer.chat_template = renderer.build_export_template()
        if system := _get_constant_system_prompt(prompt_encoder.config):
            message = json.dumps({"role": "system", "content": system}, ensure_ascii=False)
            tokenizer.chat_template = (
                f'{{% if messages[0]["role"] not in {json.dumps(list(SYSTEM_ROLES))} %}}'
                f"{{% set messages = [{message}] + messages %}}{{% endif %}}"
                f"{tokenizer.chat_template}"
            )
    tokenizer.save_pretrained(directory)
    _verify_tokenizer(directory, prompt_encoder)


def copy_processor_files(directory: Path, config: ModelConfig) -> None:
    """A server needs a multimodal model's image settings to load it, even for text."""
    for name in PROCESSOR_NAMES:
        path = cached_file(
            config.name,
            name,
            revision=config.revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        if path:
            shutil.copyfile(path, directory / name)


def _get_constant_system_prompt(config: DataConfig) -> str:
    """A chat template cannot fill a system prompt's columns, so the caller sends such a prompt."""
    system = config.system or ""
    return "" if get_field_names(system) else fill_template(system, {})


def _verify_tokenizer(directory: Path, prompt_encoder: PromptEncoder) -> None:
    config = prompt_encoder.config
    (prompt,) = prompt_encoder.make_dummy_prompts(
        [PROBE_TEXT[: prompt_encoder.max_tokens // 16 + 1]]
    )
    messages = build_messages(config, prompt.row, prompt.source)
    tokenizer = load_tokenizer(str(directory))
    if renderer := prompt_encoder.renderer:
        messages = messages[1:] if _get_constant_system_prompt(config) else messages
        kwargs = {name: value for name, value in renderer.kwargs.items() if value is not None}
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **kwargs)
    else:
        inputs = tokenizer(messages[-1]["content"])
    if inputs["input_ids"] != prompt.token_ids_T.tolist():
        raise UserError(
            "the exported tokenizer and chat template encode a prompt differently from the run's, "
            "so the export was discarded. Try another version of transformers."
        )
