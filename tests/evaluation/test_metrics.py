import numpy as np
import pytest

from align.cli.options import parse_overrides
from align.errors import UserError
from align.evaluation.metrics import load_metrics
from align.recipe import load_config

METRIC = """
import datasets
import evaluate
import numpy as np


class Lengths(evaluate.Metric):
    def _info(self):
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": text})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references, factor):
        lengths = [factor * len(text) for text in predictions]
        return {"each": lengths, "max": np.float32(max(lengths)), "pair": [1, 2], "hash": "text"}
"""


@pytest.fixture
def load_length_metric(config_file, tmp_path):
    (tmp_path / "lengths").mkdir()
    (tmp_path / "lengths/lengths.py").write_text(METRIC)

    def load_with_flags(*flags):
        flags += "--evaluation.metrics", str(tmp_path / "lengths"), "--data.reference_column", "t"
        return load_metrics(load_config(config_file(), parse_overrides(flags)), [{"t": "a"}] * 2)

    return load_with_flags


def test_metric_takes_arguments_and_values_per_example_are_averaged(load_length_metric):
    compute_metrics = load_length_metric("--evaluation.metric_arguments.lengths.factor", "10")
    columns = compute_metrics(np.array([["a", "bbb"], ["", "c"]], dtype=object))

    assert {key: values.tolist() for key, values in columns.items()} == {
        "lengths.each": [20, 5],
        "lengths.max": [30, 10],
        "lengths.pair.0": [1, 1],
        "lengths.pair.1": [2, 2],
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "'factor'.*evaluation.metric_arguments.lengths"),
        (["--evaluation.metric_arguments.length.factor", "1"], "Did you mean lengths"),
    ],
)
def test_wrong_arguments_fail_before_sampling(load_length_metric, flags, message):
    with pytest.raises(UserError, match=message):
        load_length_metric(*flags)
