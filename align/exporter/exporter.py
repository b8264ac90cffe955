"""Writes one point of a front as a PEFT adapter or a merged model, and verifies the result."""

import copy
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from numpy.typing import NDArray

from align.errors import UserError
from align.exporter.conversion import ScopeConverter
from align.exporter.model_card import build_export_record, render_model_card
from align.exporter.options import DEFAULT_CONVERSION_OPTIONS, ConversionOptions
from align.exporter.records import RECORD_NAME, ExportRecord
from align.exporter.tokenizer_files import copy_processor_files, save_tokenizer
from align.exporter.verification import compute_expected_logprobs, verify_export, verify_run
from align.lora.peft_files import save_adapter
from align.lora.weights import Adapters, sum_adapters
from align.models.loader import load_base_model
from align.models.quantization import dequantize_layers
from align.run.trained_front import TrainedFront
from align.utils.files import require_empty_directory, to_json, wrap_write_errors
from align.utils.loading import resolve_device


def export_point(
    trained_front: TrainedFront,
    preference_K: NDArray,
    output_directory: Path,
    merge: bool,
    eval_name: str | None = None,
    scope: str | None = None,
    options: ConversionOptions = DEFAULT_CONVERSION_OPTIONS,
) -> ExportRecord:
    """Nothing is written unless stock transformers and PEFT reproduce the trained policy."""
    config = trained_front.config
    is_converted = _needs_conversion(config.lora.scope, scope, merge, options)
    require_empty_directory(output_directory)
    trained_front.run.get_results_directory(eval_name)  # fails before the model is loaded
    device = resolve_device(options.device)
    converter = ScopeConverter(trained_front, options, eval_name) if is_converted else None
    # Compiled layers would skip the conversion's hooks, and so few passes gain nothing from them.
    runtime = config.runtime.model_copy(update={"compile": False})
    trained_front = copy.copy(trained_front)
    trained_front.config = config.model_copy(update={"runtime": runtime})
    adapter = trained_front.build_adapter(preference_K)
    with wrap_write_errors(output_directory):
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        temporary_directory = TemporaryDirectory(dir=output_directory.parent, prefix=".export-")
    with temporary_directory as temporary:
        policy, prompt_encoder = trained_front.load_policy(torch.device("cpu"), "float32")
        prompts, trainer_gap = verify_run(trained_front, policy, prompt_encoder, preference_K)
        conversion = None
        if converter:
            # In bfloat16, rounding alone would add to the KL.
            adapter, conversion = converter.convert_adapter(
                policy if device.type == "cpu" else trained_front.load_policy(device, "float32")[0],
                prompt_encoder,
                preference_K,
            )
        expected = compute_expected_logprobs(policy, adapter, prompts, is_converted)
        eos_ids = policy.eos_ids
        del policy
        staging = Path(temporary) / "staging"
        with wrap_write_errors(output_directory):
            rank = _save_weights(staging, trained_front, adapter, merge, is_converted)
            save_tokenizer(staging, prompt_encoder)
            verification = verify_export(config.model, staging, merge, expected)
            record = build_export_record(
                trained_front,
                preference_K,
                eos_ids,
                rank,
                verification,
                trainer_gap,
                prompt_encoder.renderer,
                eval_name,
                conversion,
            )
            transformers.GenerationConfig(**record.generation_kwargs).save_pretrained(staging)
            (staging / RECORD_NAME).write_text(to_json(record.to_dict(), indent=1), "utf-8")
            (staging / "README.md").write_text(render_model_card(record), "utf-8")
            output_directory.mkdir(exist_ok=True)
            mode = (staging / "README.md").stat().st_mode
            for path in staging.iterdir():
                if path.is_file():  # safetensors creates files that only their owner can read
                    path.chmod(mode)
                path.replace(output_directory / path.name)
    return record


def _needs_conversion(
    trained_scope: str, scope: str | None, merge: bool, options: ConversionOptions
) -> bool:
    if scope not in (None, "all", trained_scope):
        raise UserError(
            f"a run with lora.scope={trained_scope} cannot be exported with scope={scope}. "
            "Use --scope all, or omit it."
        )
    if merge and scope == "response":
        raise UserError("a merged model adapts every token. Omit --merge or --scope response.")
    is_converted = trained_scope == "response" and (merge or scope == "all")
    for name, default in ConversionOptions._field_defaults.items():
        if not is_converted and getattr(options, name) != default:
            flag = "--data.*" if name == "read_options" else f"--{name.replace('_', '-')}"
            raise UserError(
                f"{flag} would have no effect: it applies when --scope all or --merge converts a "
                f"run with lora.scope=response, and this run has lora.scope={trained_scope}. "
                f"Omit it{', or add --scope all' * (trained_scope == 'response')}."
            )
    return is_converted


def _save_weights(
    directory: Path, trained_front: TrainedFront, adapter: Adapters, merge: bool, is_converted: bool
) -> int | None:
    """Return the adapter's rank, or None if it is merged."""
    config = trained_front.config
    adapter = sum_adapters([trained_front.initial_adapter, adapter])
    if not merge:
        invocation = [] if is_converted else trained_front.front.invocation
        return save_adapter(directory, adapter, config, config.model.revision, invocation)
    model = load_base_model(config.model, torch.float32, adapter).model
    dequantize_layers(model)  # quantizing the merged weights again would change the policy
    model.save_pretrained(directory)
    if model.config.get_text_config() is not model.config:
        copy_processor_files(directory, config.model)
    return None
