"""An export's metadata and model card: how to prompt it, and its measured scores."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import NDArray

from align.data.chat import ChatRenderer
from align.evaluation.measurements import load_point_measurements
from align.exporter.records import ConversionRecord, ExportRecord, MeasuredPoint
from align.exporter.verification import ExportVerification
from align.models.quantization import BITSANDBYTES_KWARGS
from align.run.trained_front import TrainedFront
from align.utils.formatting import TEMPLATE_FILTERS, format_number
from align.utils.templates import get_field_names, to_python_expression


def build_export_record(
    trained_front: TrainedFront,
    preference_K: NDArray,
    eos_ids: list[int],
    rank: int | None,
    verification: ExportVerification,
    trainer_gap: float | None,
    renderer: ChatRenderer | None = None,
    eval_name: str | None = None,
    conversion: ConversionRecord | None = None,
) -> ExportRecord:
    config = trained_front.config
    sampling_params = config.evaluation_sampling_params
    measurements = load_point_measurements(trained_front.run, preference_K, eval_name)
    measured = [measurements.reference, *measurements.points] if measurements.points else []
    # Set every sampling parameter, or the checkpoint's generation_config would supply its own.
    temperature = sampling_params.temperature
    kwargs: dict[str, Any] = {"do_sample": temperature > 0, "repetition_penalty": 1.0}
    if temperature:
        kwargs |= {"temperature": temperature, "top_k": 0, "top_p": 1.0}
    kwargs |= {"max_new_tokens": sampling_params.max_new_tokens, "eos_token_id": eos_ids}
    model_path = Path(config.model.name)
    quantization = config.model.quantization
    return ExportRecord(
        base_model=model_path.name if model_path.is_absolute() else config.model.name,
        preference=trained_front.preference_to_dict(preference_K),
        scope="all" if conversion else config.lora.scope,
        rank=rank,
        template=config.data.prompt_template,
        system=config.data.system,
        conversational=bool(config.data.conversational),
        chat=config.data.chat,
        chat_template_kwargs={
            name: value
            for name, value in config.data.resolved_chat_template_kwargs.items()
            if value is not None
        },
        strip_reasoning=bool(renderer and renderer.strips_reasoning()),
        opens_reasoning=bool(renderer and renderer.opens_reasoning),
        strip_leading_space=sampling_params.strip_leading_space,
        generation_kwargs=kwargs,
        stop_strings=list(sampling_params.stop),
        is_measured=measurements.is_measured,
        heldout_count=measurements.row_count,
        measured=[MeasuredPoint.model_validate(dict(point)) for point in measured],
        scores_origin=measurements.origin,
        # A leak names local runs, and its rows are not among the measured ones.
        findings=[d.text for d in measurements.diagnostics if d.kind != "leak"],
        logit_gap=verification.logit_gap,
        trainer_gap=trainer_gap,
        conversion=conversion,
        auto_class=verification.auto_class,
        is_base_local=model_path.is_dir(),
        quantization=quantization,
        quantization_config=BITSANDBYTES_KWARGS[quantization] if quantization and rank else None,
        is_checkpoint_quantized=verification.is_checkpoint_quantized,
    )


def describe_verification(record: ExportRecord) -> str:
    policy = "the distilled adapter" if record.conversion else "the policy reloaded from the run"
    text = f"The export's log-probabilities are within {record.logit_gap:.1g} nats of {policy}."
    if record.trainer_gap is None:
        return f"{text} The run has no record of the trainer's to compare with."
    return f"{text} The reloaded slots are within {record.trainer_gap:.1g} nats of the trainer's."


def describe_quantization(record: ExportRecord) -> str:
    text = f"It was trained and scored on the base model quantized to {record.quantization}"
    if record.rank is None:
        return f"{text}, and holds those weights dequantized. Quantizing it again changes it."
    return f"{text}. On an unquantized or differently quantized base, it is another policy."


def describe_conversion(conversion: ConversionRecord) -> str:
    text = (
        f"It was distilled from a response-scope adapter in {conversion.step_count} steps. Its KL "
        f"from that original is {format_number(conversion.kl)} ± "
        f"{format_number(conversion.kl_standard_error)} nats per completion on "
        f"{conversion.heldout_count} held-out prompts, at temperature {conversion.temperature:g}."
    )
    if count := conversion.unscored_count:
        text += f" {count} of its completions lack a score, and are excluded from its mean scores."
    return text


def render_model_card(record: ExportRecord) -> str:
    environment = Environment(
        loader=PackageLoader("align.exporter", "."), undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= TEMPLATE_FILTERS | {
        "repr": repr,
        "to_python": to_python_expression,
        "describe_conversion": describe_conversion,
    }
    names = get_field_names(record.template) + get_field_names(record.system or "")
    columns = dict.fromkeys(names, "...")
    template = environment.get_template("model_card.md.jinja")
    verification = describe_verification(record)
    notes = {"verification": verification, "quantization_note": describe_quantization(record)}
    return template.render(record, columns=columns, **notes) + "\n"
