"""report.html during training: the curves so far."""

from functools import cache
from pathlib import Path

from plotly.offline import get_plotlyjs

from align.config.schema import Config
from align.report.pages import ENVIRONMENT
from align.report.plots import make_training_plots
from align.run.directory import RunDirectory
from align.utils.files import read_jsonl, write_atomically

RELOAD_SECONDS = 30
RELOAD_TAG = b'<meta http-equiv="refresh"'
MAX_HEAD_BYTES = 4096
PLOTLY_PLACEHOLDER = "/* plotly.js */"


def has_final_report(run: RunDirectory) -> bool:
    """Return whether report.html exists, and is not the page of `write_progress_report`."""
    if not run.report_path.exists():
        return False
    with run.report_path.open("rb") as file:
        return RELOAD_TAG not in file.read(MAX_HEAD_BYTES)


def write_progress_report(run: RunDirectory, config: Config, path: Path | None = None) -> None:
    """Write a page that reloads itself to `path`, by default `run.report_path`.

    It needs only metrics.jsonl, so it also works before the first checkpoint.
    """
    step_metrics = read_jsonl(run.metrics_path) if run.metrics_path.exists() else []
    plots = make_training_plots(step_metrics, config, per_slot=config.front.route == "grid")
    page = ENVIRONMENT.get_template("progress.html.jinja").render(
        name=run.name,
        config=config,
        objectives=list(config.objectives),
        step=len(step_metrics),
        reload_seconds=RELOAD_SECONDS,
        plots={"training": plots},
        plotly=PLOTLY_PLACEHOLDER,
    )
    # Decoding, rendering and encoding plotly.js's 5 MB in each round would be most of the cost.
    before, _, after = page.rpartition(PLOTLY_PLACEHOLDER)
    with write_atomically(path or run.report_path) as partial_path, partial_path.open("wb") as file:
        file.writelines([before.encode(), _load_plotly_bytes(), after.encode()])


@cache
def _load_plotly_bytes() -> bytes:
    return str(get_plotlyjs()).encode()
