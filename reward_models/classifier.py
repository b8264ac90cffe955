"""`type: classifier`: one label's logit in a sequence classifier, or the difference of two."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from align.errors import RewardError
from reward_models.input_formatter import INPUT_CONFIG_KEY, RewardInputFormatter
from reward_models.interface import ModelReward, RewardInput
from reward_models.model_runner import RewardModelRunner, TokenBatches
from reward_models.specs import DEFAULT_INPUT, ClassifierSpec


def _validate_pair_separator(tokenizer: Any) -> None:
    """A decoder's tokenizer concatenates a text pair, at most with a second BOS between them."""
    encoding = tokenizer("a", "b", return_special_tokens_mask=True)
    is_special_T = encoding["special_tokens_mask"]
    inner_indices = range(is_special_T.index(0), len(is_special_T) - 1)
    separator_ids = {encoding["input_ids"][i] for i in inner_indices if is_special_T[i]}
    if separator_ids <= {tokenizer.bos_token_id}:
        raise RewardError(
            f"{tokenizer.name_or_path} has neither a chat template nor a separator for a text "
            "pair, so `input` is required. Set it to the format that the model was trained on, "
            'such as input: "{prompt}{completion}{eos_token}" for TRL\'s RewardTrainer, or '
            'input: "{completion}" for a classifier of single texts.'
        )


class ClassifierReward(ModelReward):
    def __init__(self, spec: ClassifierSpec, device: torch.device, dtype: torch.dtype) -> None:
        overrides = {"num_labels": spec.num_labels} if spec.num_labels else {}
        self.spec = spec
        self.runner = RewardModelRunner(
            AutoModelForSequenceClassification, spec, device, dtype, **overrides
        )
        self.label_index = self._get_label_index(spec.label)
        self.minus_label_index = (
            None if spec.minus_label is None else self._get_label_index(spec.minus_label)
        )
        self.max_tokens = self.runner.max_tokens
        config = self.runner.model.config
        tokenizer = self.runner.tokenizer
        templates = spec.input or getattr(config, INPUT_CONFIG_KEY, None)
        if templates is None and spec.legacy_scoring:
            templates = DEFAULT_INPUT
        elif templates is None and not tokenizer.chat_template:
            _validate_pair_separator(tokenizer)
            templates = DEFAULT_INPUT
        self.formatter = RewardInputFormatter(
            templates, tokenizer, self.max_tokens, truncates_text=spec.legacy_scoring
        )
        # The rule of transformers' text-classification pipeline.
        is_multi_label = config.problem_type == "multi_label_classification"
        self.uses_sigmoid = config.num_labels == 1 or (is_multi_label and not spec.legacy_scoring)

    def _get_label_index(self, label: int | str | None) -> int:
        labels = self.runner.model.config.id2label
        if label is None and len(labels) == 1:
            return 0
        for index, name in labels.items():
            if str(label).casefold() in (str(index), name.casefold()):
                return index
        raise RewardError(f"label is {label}, but {self.spec.model} has {labels}. Choose one.")

    def prepare_inputs(self, inputs: Sequence[RewardInput]) -> TokenBatches:
        encoding, truncated_count = self.formatter.encode_inputs(inputs)
        self.record_inputs(len(inputs), truncated_count)
        return self.runner.make_batches(encoding)

    def compute_scores(self, batches: TokenBatches) -> Tensor:
        outputs_NL = self.runner.run_batches(batches, lambda output, _: output.logits.float())
        if self.spec.probability:
            outputs_NL = outputs_NL.sigmoid() if self.uses_sigmoid else outputs_NL.softmax(dim=1)
        if self.minus_label_index is None:
            return outputs_NL[:, self.label_index]
        return outputs_NL[:, self.label_index] - outputs_NL[:, self.minus_label_index]

    def decode_inputs(self, reward_input: RewardInput) -> list[str]:
        return self.runner.decode_batches(self.prepare_inputs([reward_input]))
