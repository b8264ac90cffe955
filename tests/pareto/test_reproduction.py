import subprocess
import sys
from pathlib import Path

import pytest

from align.pareto.metrics import gap_ratio, spacing_cv
from align.pareto.problems import fishwood
from scripts.reproduction.baselines import run_optimistic_linear_support, run_soup


def test_optimistic_linear_support_matches_known_metrics():
    points_SK = fishwood.compute_points(
        run_optimistic_linear_support(11, fishwood.compute_optimal_logits)
    )

    assert spacing_cv(points_SK) == pytest.approx(0.358142, abs=1e-5)
    assert gap_ratio(points_SK) == pytest.approx(2.479351, abs=1e-5)


def test_soup_matches_paper():
    assert spacing_cv(fishwood.compute_points(run_soup(11))) == pytest.approx(0.200, abs=1e-3)


def test_script_prints_tables():
    script = Path(__file__).parents[2] / "scripts" / "reproduce.py"
    command = [sys.executable, script, "--only", "gear", "concave"]
    output = subprocess.check_output(command, text=True)

    assert "| Uniform weights | 0.668685 | 6.081774 |" in output
    assert "| circle, chebyshev, uniform | 0.20231 (0.20231) |" in output
