"""Held-out hypervolume against training time: the clock, the stored points and their plot."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from matplotlib.figure import Figure

from align.config.schema import Config
from align.pareto.metrics import hypervolume
from align.rollout.results import RolloutResults
from align.utils.files import read_jsonl, write_atomically, write_jsonl
from reward_models.normalizer import RewardNormalizer

ClockName = Literal["wall", "cpu"]
OURS = "ours"


class Duration(NamedTuple):
    """In seconds. `cpu` is the process's CPU time, summed over its threads."""

    wall: float = 0.0
    cpu: float = 0.0

    @classmethod
    def compute_total(cls, durations: Iterable[Duration]) -> Self:
        return cls(*map(sum, zip(*durations, strict=True)))


class Stopwatch:
    def __init__(self, elapsed: Duration) -> None:
        self.offset = Duration(
            time.perf_counter() - elapsed.wall, time.process_time() - elapsed.cpu
        )

    def get_elapsed(self) -> Duration:
        return Duration(
            time.perf_counter() - self.offset.wall, time.process_time() - self.offset.cpu
        )


class Budget(NamedTuple):
    seconds: float
    clock: ClockName

    def compute_used_fraction(self, elapsed: Duration) -> float:
        return getattr(elapsed, self.clock) / self.seconds


class Curve(NamedTuple):
    method: str  # OURS, or TRL's multi_objective_aggregation
    learning_rate: float

    @property
    def name(self) -> str:
        return f"{self.method}-{self.learning_rate:g}"


class CurvePoint(NamedTuple):
    """One line of curves.jsonl. The peer's times and completions are sums over its runs."""

    method: str
    learning_rate: float
    stage: int  # our round, or the index of the peer's time limit
    wall_seconds: float
    cpu_seconds: float
    completion_count: int
    hypervolume: float  # of J
    reward_hypervolume: float  # of the standardized scores, without the KL and EOS penalties
    j_SK: list[list[float]]
    scores_SK: list[list[float]]
    kl_S: list[float]

    @property
    def curve(self) -> Curve:
        return Curve(self.method, self.learning_rate)

    def get_seconds(self, clock: ClockName) -> float:
        return self.wall_seconds if clock == "wall" else self.cpu_seconds


class CurveLog:
    """curves.jsonl and curves.svg, which are rewritten for each new point."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.path = config.output_dir / "curves.jsonl"

    @property
    def points(self) -> list[CurvePoint]:
        """Read at each use, since another process may be measuring another method."""
        return [CurvePoint(**row) for row in read_jsonl(self.path)] if self.path.exists() else []

    def has_point(self, curve: Curve, stage: int) -> bool:
        return any((point.curve, point.stage) == (curve, stage) for point in self.points)

    def add_point(
        self,
        curve: Curve,
        stage: int,
        elapsed: Duration,
        completion_count: int,
        results: RolloutResults,
        reward_normalizer: RewardNormalizer,
    ) -> None:
        """`results` are the slots' held-out completions."""
        config = self.config
        j_SK = results.compute_mean(results.compute_objective_values(reward_normalizer, config.ppo))
        clipped_SBK = reward_normalizer.clip_outliers(results.scores_SBK)
        rewards_SK = results.compute_mean(reward_normalizer.standardize_scores(clipped_SBK))
        reference_point_K = np.full(len(config.objectives), config.front.hypervolume_reference)
        point = CurvePoint(
            *curve,
            stage,
            *elapsed,
            completion_count,
            hypervolume=hypervolume(-j_SK, -reference_point_K),
            reward_hypervolume=hypervolume(-rewards_SK, -reference_point_K),
            j_SK=j_SK.tolist(),
            scores_SK=results.compute_mean(results.scores_SBK).tolist(),
            kl_S=results.compute_mean(results.kl_SB).tolist(),
        )
        write_jsonl(self.path, [item._asdict() for item in (*self.points, point)])
        save_plot(self.points, self.path.with_suffix(".svg"))
        print(describe_point(point), flush=True)


def describe_point(point: CurvePoint) -> str:
    return (
        f"{point.curve.name}: hypervolume {point.hypervolume:.3f} after {point.wall_seconds:.0f} s "
        f"({point.cpu_seconds:.0f} core-seconds, {point.completion_count} completions)"
    )


def compare_with_peer(points: Sequence[CurvePoint]) -> Iterator[str]:
    """Compare the peer's best point with our first point that reaches it, without interpolation."""
    peer_points = [point for point in points if point.method != OURS]
    our_points = [point for point in points if point.method == OURS]
    if not (peer_points and our_points):
        return
    target = max(peer_points, key=lambda point: point.hypervolume)
    yield f"The peer's best is {describe_point(target)}"
    if not (reached := [point for point in our_points if point.hypervolume >= target.hypervolume]):
        best = max(our_points, key=lambda point: point.hypervolume)
        yield f"We do not reach it. Our best is {describe_point(best)}"
        return
    first = min(reached, key=lambda point: point.cpu_seconds)
    yield f"We first reach it at {describe_point(first)}"
    yield (
        f"The peer takes {target.wall_seconds / first.wall_seconds:.1f} times the wall-clock time, "
        f"and {target.cpu_seconds / first.cpu_seconds:.1f} times the CPU time."
    )


def save_plot(points: Sequence[CurvePoint], path: Path) -> None:
    points_by_curve = defaultdict(list)
    for point in points:
        points_by_curve[point.curve].append(point)
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    labels: dict[ClockName, str] = {"wall": "wall-clock minutes", "cpu": "core-minutes"}
    for axes, clock in zip(figure.subplots(1, 2, sharey=True), labels, strict=True):
        axes.set(xlabel=labels[clock], xscale="log")
        axes.spines[["top", "right"]].set_visible(False)
        for curve, curve_points in points_by_curve.items():
            minutes = [point.get_seconds(clock) / 60 for point in curve_points]
            values = [point.hypervolume for point in curve_points]
            axes.plot(minutes, values, "o-" if curve.method == OURS else "s--", label=curve.name)
    figure.axes[0].set_ylabel("held-out hypervolume of J")
    figure.axes[0].legend(frameon=False)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="svg")
