import io

import numpy as np
import pytest

from align.recipe import load_config
from align.training.display import ProgressDisplay
from align.training.metrics import StepMetrics

COMPLETION = "[bold]a[/red] :smile: \x1b]0;title\x07\x9b2J\r\n\u202eb"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_step_shows_raw_scores_and_an_escaped_sample(is_terminal, config_file, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    config = load_config(config_file())
    values = dict.fromkeys(StepMetrics._fields, np.zeros(1))
    metrics = StepMetrics(**values)._replace(
        seconds=1.0,
        phase_seconds={},
        preferences_SK=np.array([[0.5, 0.5]]),
        scores_SK=np.array([[1.25, 7.5]]),
    )
    display = ProgressDisplay(config, visible=True)
    display.console.file = io.StringIO()
    with display:
        display.show_step(1, 0, metrics, np.array([COMPLETION], object), is_round_end=True)
    output = display.console.file.getvalue()

    assert all(text in output for text in ("count_a", "1.25", "7.50", repr(COMPLETION)))
    assert not any(text in output for text in ("\x1b]", "\x07", "\x9b", "\u202e"))
