import json
import re

from tests import letter_count_task
from tests.utils import read_front, run_command


def score_brevity(completions, **_):
    return [-len(text) for text in completions]


def score_quoting(completions, post, **_):
    pairs = zip(completions, post, strict=True)
    return [float(len(text) > 8 and source.startswith(text)) for text, source in pairs]


def test_check_reports_scales_gamed_rewards_and_step_time(
    tmp_path, tiny_model, trained_run, capsys
):
    path = letter_count_task.write_config(tmp_path, tiny_model)
    objectives = {
        name: f'{{"type": "python", "function": "{__file__}:score_{name}", "scale": 1}}'
        for name in ("brevity", "quoting")
    }
    flags = [
        argument for name, spec in objectives.items() for argument in (f"--objectives.{name}", spec)
    ]
    output = run_command(capsys, "check", path, *flags)

    assert "<|im_start|>user" in output
    assert "Summarize: " in output
    assert re.search(
        rf"count_e .* {read_front(trained_run())['scales']['count_e']:.2f} +0 +1.00", output
    )
    assert re.search(r"brevity is gamed by: an empty completion", output)
    assert "quoting is gamed by: the first sentence, copied." in output
    assert re.search(r"A step of 4 slots took [\d.]+ s, so 9 steps", output)
    assert not (tmp_path / "run").exists()


def test_check_counts_truncation_and_shows_model_inputs(tmp_path, tiny_model, nli_model, capsys):
    path = letter_count_task.write_config(tmp_path, tiny_model)
    objective = {"type": "embedding", "model": nli_model, "max_tokens": 5, "scale": 1}
    judge = {"type": "entailment", "model": nli_model}
    flags = ["--objectives.similar", json.dumps(objective), "--front.slots", 3]
    flags += ["--evaluation.judges.faithful", json.dumps(judge), "--data.max_prompt_tokens", 30]
    output = run_command(capsys, "check", path, *flags)

    assert "80 prompts truncated to 30 tokens" in output
    assert re.search(r"similar: \d+ of \d+ inputs exceed max_tokens=5 and were truncated", output)
    assert "The input of objectives.similar, sequence 2 of 2:\n  <s>" in output
    assert re.search(r"The input of evaluation.judges.faithful:\n  <s>.*</s></s>", output)
