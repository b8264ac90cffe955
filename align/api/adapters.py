"""`align.export` and `align.load`: any point of a front, on disk or in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from align.api.arguments import Dataset, StrPath, convert_examples
from align.api.run import Run
from align.data.options import DEFAULT_READ_OPTIONS, ReadOptions
from align.errors import UserError
from align.exporter.options import DEFAULT_MAX_KL, DEFAULT_MAX_STEPS, ConversionOptions
from align.run.trained_front import TrainedFront
from align.utils.console import log_to_console, make_console
lazy from align.exporter.exporter import export_point
lazy from align.exporter.hub import HubRepository
lazy from align.exporter.records import ExportRecord
lazy from align.serving.llm import FrontLLM


def export(
    run: StrPath,
    to: StrPath,
    *,
    preference: Mapping[str, float] | None = None,
    position: float | None = None,
    slot: int | None = None,
    merge: bool = False,
    eval_name: str | None = None,
    scope: Literal["all", "response"] | None = None,
    data: StrPath | Dataset | None = None,
    max_kl: float = DEFAULT_MAX_KL,
    max_steps: int = DEFAULT_MAX_STEPS,
    device: str | None = None,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    push_to_hub: str | None = None,
    public: bool = False,
) -> ExportRecord:
    """Write the PEFT adapter of one point, and return the content of its pareto_align.json.

    Args:
        run: A run directory, or the result of `align.train`.
        to: A new or empty directory.
        preference: Weights by objective. Pass exactly one of this, `position` and `slot`.
        position: A fraction of the front's arc length, from 0 to 1.
        slot: The index of an evaluated point.
        merge: Write a whole model, in float32. It implies scope="all".
        eval_name: The `name` of an `align.evaluate` on other data, whose scores to report.
        scope: "all" converts a response-scope run's adapter to an ordinary LoRA, by distillation.
        data: A file or a data set to distill on. Needed if the run had a `train_dataset`.
        max_kl: The held-out nats per completion from the original, above which nothing is written.
        max_steps: The limit on the distillation's optimizer steps.
        device: Where to distill. By default a GPU, if any.
        read_options: How to read the file `data`.
        push_to_hub: The id of a model repository to upload the export to.
        public: Upload to a public repository, instead of a private one.
    """
    if public and push_to_hub is None:
        raise UserError("--public would have no effect without --push-to-hub. Omit it.")
    trained_front = TrainedFront(Path(run), dict(run.functions) if isinstance(run, Run) else None)
    preference_K = trained_front.resolve_preference(preference, position, slot)
    options = ConversionOptions(convert_examples(data), max_kl, max_steps, device, read_options)
    repository = None if push_to_hub is None else HubRepository(push_to_hub, public)
    console = make_console()
    with log_to_console(console):
        record = export_point(
            trained_front, preference_K, Path(to), merge, eval_name, scope, options
        )
    if repository:
        url = repository.upload_export(Path(to), f"Export {record.format_preference()}")
        console.print(f"Pushed to the {'public' if public else 'private'} repository {url}")
    return record


def load(run: StrPath, device: str | None = None) -> FrontLLM:
    """Load a run, to generate at any preference. `device` defaults to a GPU, if any."""
    return FrontLLM(TrainedFront(Path(run)), device)
