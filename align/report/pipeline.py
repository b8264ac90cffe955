"""What `align eval` does: evaluate a run, then write its report."""

from align.errors import UserError
from align.evaluation.evaluator import Evaluator
from align.evaluation.results import get_completions_path, write_completions
from align.evaluation.summary import summarize_results
from align.report.writer import write_results
from align.run.evaluation import EvaluationSummary
from align.utils.files import write_jsonl

LOCK_TIMEOUT_SECONDS = 30  # a trainer that has just finished still writes its report


def evaluate_and_report(evaluator: Evaluator) -> EvaluationSummary:
    run = evaluator.run
    directory = evaluator.results_directory
    front = evaluator.primary.front
    # No trainer locks a snapshot, so a wait for it ends with another reader's evaluation.
    with run.acquire_lock(-1 if front.checkpoint else LOCK_TIMEOUT_SECONDS):
        if run.load_front().steps != front.steps:
            raise UserError(f"{run.path} was trained further meanwhile. Run `align eval` again.")
        results = evaluator.evaluate()
        summary = summarize_results(results, run, evaluator.config)
        if directory is not run:
            write_jsonl(directory.heldout_path, results.rows)
        if results.scorers:
            write_completions(
                get_completions_path(run, directory, results.scorers),
                results.point_names,
                summary.objectives,
                results.rollout_results,
                results.judges,
                results.row_indices,
            )
        write_results(run, directory, results, summary, evaluator.config)
        if not results.scorers:
            run.rescored_path.unlink(missing_ok=True)
    return summary
