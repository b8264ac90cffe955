"""The prompts, rewards and held-out sampling that both methods share."""

from collections.abc import Sequence
from pathlib import Path

from align.config.schema import Config
from align.data.splits import load_splits
from align.evaluation.scoring import score_points
from align.lora.peft_files import load_adapter
from align.lora.weights import cast_adapters, stack_adapters
from align.rollout.results import RolloutResults
from align.training.trainer import Trainer
from align.utils.distributed import DistributedContext


class AdapterScorer(Trainer):
    def __init__(self, config: Config) -> None:
        distributed = DistributedContext.require_single_process(config.runtime.threads)
        super().__init__(config, load_splits(config.data), distributed)

    def score_adapters(self, directories: Sequence[Path]) -> RolloutResults:
        """Score PEFT adapters on the held-out prompts, with the sampling noise of `align eval`."""
        adapters = stack_adapters([load_adapter(path, self.config.lora) for path in directories])
        return score_points(
            self.policy,
            cast_adapters(adapters, self.policy.head_VW),
            self.heldout_prompts,
            self.reward_manager,
            self.config,
            self.distributed,
            with_reference=False,
        )
