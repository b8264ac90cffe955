"""Our curve: one run of `align train`, scored at geometrically spaced rounds.

Its time includes loading, calibration and checkpoints, and excludes held-out scoring.
"""

from functools import cached_property

import numpy as np

from align.config.schema import Config
from align.evaluation.front import restore_normalizer
from align.run.directory import RunDirectory
from align.run.snapshot import open_run
from align.training.callbacks import Callback, TrainingProgress
from align.training.loop import train
from align.utils.files import read_jsonl, write_jsonl
from scripts.front_benchmark.curves import OURS, Budget, Curve, CurveLog, Duration, Stopwatch
from scripts.front_benchmark.scorer import AdapterScorer


class CurveRecorder(Callback):
    def __init__(self, config: Config, log: CurveLog, budget: Budget, point_count: int) -> None:
        self.config = config
        self.log = log
        self.budget = budget
        self.curve = Curve(OURS, config.ppo.learning_rate)
        self.run = RunDirectory(config.output_dir)
        self.scored_rounds = set(np.geomspace(config.front.rounds, 1, point_count).round())
        self.times_path = config.output_dir.with_name(f"{config.output_dir.name}-times.jsonl")
        rows = read_jsonl(self.times_path) if self.times_path.exists() else []
        # By step. The steps after the last checkpoint are trained and timed again.
        self.times = [Duration(*row) for row in rows[: self.run.count_saved_steps()]]
        self._restart_stopwatch()

    @cached_property
    def scorer(self) -> AdapterScorer:
        return AdapterScorer(self.config)

    def _restart_stopwatch(self) -> None:
        self.stopwatch = Stopwatch(self.times[-1] if self.times else Duration())

    def on_step_end(self, progress: TrainingProgress) -> None:
        # A process that is killed just after a checkpoint has not stored that step's time.
        self.times += [self.stopwatch.get_elapsed()] * (progress.step - len(self.times))
        write_jsonl(self.times_path, self.times)
        if self.record_point(progress.step):
            progress.request_stop()

    def record_point(self, step: int) -> bool:
        """Score the front, if `step` ends a scored round. Return whether the curve is complete."""
        config, front = self.config, self.config.front
        round_number, remainder = divmod(step - front.warmup_steps, front.steps_per_round)
        if round_number < 1 or remainder:
            return False
        elapsed = self.times[-1]
        is_last = round_number == front.rounds or self.budget.compute_used_fraction(elapsed) >= 1
        is_due = is_last or round_number in self.scored_rounds
        if is_due and not self.log.has_point(self.curve, round_number):
            snapshot = open_run(self.run.path)
            record = snapshot.load_front()
            results = self.scorer.score_adapters([snapshot.path / p.adapter for p in record.points])
            slot_steps = sum(len(row["reward"]) for row in read_jsonl(snapshot.metrics_path))
            count = slot_steps * config.ppo.batch_size * config.ppo.num_generations
            normalizer = restore_normalizer(record)
            self.log.add_point(self.curve, round_number, elapsed, count, results, normalizer)
        self._restart_stopwatch()
        return is_last


def measure_our_curve(config: Config, log: CurveLog, budget: Budget, point_count: int) -> None:
    """Train to the last round, or to the end of the round in which `budget` is used up."""
    recorder = CurveRecorder(config, log, budget, point_count)
    if not (recorder.times and recorder.record_point(recorder.run.count_saved_steps())):
        train(config, callbacks=[recorder])
