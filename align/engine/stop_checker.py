"""The early exit of a rollout batch, on the device, because a CUDA graph cannot detokenize.

It never fires before `StopRule` does, and it may fire later: the rule then shortens the completion.
"""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor
from transformers import StopStringCriteria

from align.engine.detokenizer import REPLACEMENT_CHARACTER
from align.engine.stop_rule import StopRule
from align.models.policy import Policy

UNMATCHED_ID = 2**30  # StopStringCriteria matches nothing with an id beyond the vocabulary


class StopChecker:
    def __init__(self, policy: Policy, stop: Sequence[str]) -> None:
        self.stop_rule = StopRule(policy)
        skipped_tokens = self.stop_rule.detokenizer.skipped_tokens
        stop_ids = [*policy.eos_ids, *(i for i, token in skipped_tokens.items() if token in stop)]
        device = policy.device_config.device
        self.stop_ids_E = torch.tensor(stop_ids, dtype=torch.long, device=device)
        if self.stop_rule.strips_reasoning():
            stop = ()  # they do not apply in a reasoning block, which only the rule can locate
        self.criteria: StopStringCriteria | None = None
        if strings := [string for string in stop if REPLACEMENT_CHARACTER not in string]:
            with suppress(ValueError):  # raised for a vocabulary that it cannot analyze
                self.criteria = StopStringCriteria(policy.tokenizer, strings)
        if self.criteria is not None:
            # Give special tokens the last row, of UNMATCHED_ID. The library caches the original.
            table = self.criteria.embedding_vec.clone()
            table[list(skipped_tokens)] = table[-1].clone()
            # The library would copy them in its first call, which a CUDA graph cannot capture.
            self.criteria.embedding_vec = table.to(device)
            self.criteria.target_lens = self.criteria.target_lens.to(device)

    def check_stop(self, tokens_T: Tensor, last_1: Tensor) -> Tensor:
        """Return True only if the completion stops at or before the token at index `last_1`."""
        is_stop_id = (tokens_T.index_select(-1, last_1) == self.stop_ids_E).any(dim=-1)
        if self.criteria is None:
            return is_stop_id
        window_size = self.criteria.maximum_token_len
        window_L = last_1 + torch.arange(1 - window_size, 1, device=last_1.device)
        recent_L = tokens_T.index_select(-1, window_L.clamp(min=0))
        recent_L = recent_L.masked_fill(window_L < 0, UNMATCHED_ID)
        is_match = self.criteria(recent_L.view(-1, window_size), None).view_as(is_stop_id)
        return is_stop_id | is_match
