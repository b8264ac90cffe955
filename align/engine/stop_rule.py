"""The stop rule, which decides the length and the text of every rollout and served completion.

A completion stops at an EOS id, or at the token that completes a stop string. Otherwise it is
truncated at max_new_tokens. Its text excludes the reasoning block, special tokens, and everything
from the stop string on. A special token matches only a stop string that contains all of it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal, NamedTuple

from align.config.schema import SamplingParams
from align.data.chat import REASONING_END, REASONING_START
from align.engine.detokenizer import REPLACEMENT_CHARACTER, Detokenizer
from align.models.policy import Policy


class Completion(NamedTuple):
    token_ids: list[int]  # including the token that stopped it
    text: str  # without a finish_reason, only the prefix that later tokens cannot change
    reasoning: str
    finish_reason: Literal["stop", "length"] | None


class StopRule:
    def __init__(self, policy: Policy) -> None:
        self.eos_ids = policy.eos_ids
        renderer = policy.renderer
        self.reasoning_parser = renderer if renderer and renderer.parses_reasoning else None
        visible_tokens = (REASONING_START, REASONING_END) if self.reasoning_parser else ()
        self.detokenizer = Detokenizer(policy.tokenizer, visible_tokens)

    def strips_reasoning(self, prompt_suffix: str | None = None) -> bool:
        return bool(self.reasoning_parser and self.reasoning_parser.strips_reasoning(prompt_suffix))

    def check_completion(
        self,
        token_ids: list[int],
        params: SamplingParams,
        prompt_suffix: str | None = None,
        is_last: bool = False,
    ) -> Completion:
        """Apply the rule to a completion that did not stop before its last token.

        `prompt_suffix` is the end of the prompt's text, unless the run's template produced it.
        """
        is_eos = token_ids[-1] in self.eos_ids
        skipped_tokens = self.detokenizer.skipped_tokens
        text_ids = token_ids[:-1] if is_eos and token_ids[-1] not in skipped_tokens else token_ids
        reasoning, text = self._decode_answer(text_ids, params, prompt_suffix)
        stable_text = text.rstrip(REPLACEMENT_CHARACTER)  # the last character may be incomplete
        special_tokens = [
            (len(self._decode_answer(text_ids[:index], params, prompt_suffix)[1]), token)
            for index, token in self._find_special_stop_tokens(text_ids, params.stop)
        ]
        length = max([len(stable_text), *(index for index, _ in special_tokens)])
        may_start_reasoning = not reasoning and REASONING_START.startswith(text.lstrip())
        if may_start_reasoning and not (is_eos or is_last) and self.strips_reasoning(prompt_suffix):
            # Later tokens decide whether this text is part of the answer.
            stop = [s for s in params.stop if any(token in s for _, token in special_tokens)]
            if find_stop_index(text, special_tokens, stop) is None:
                return Completion(token_ids, "", reasoning, None)
        stop_index = find_stop_index(text[:length], special_tokens, params.stop)
        if stop_index is not None or is_eos:
            return Completion(token_ids, text[:stop_index], reasoning, "stop")
        if is_last:
            return Completion(token_ids, text, reasoning, "length")
        end = find_stop_index(text[:length], special_tokens, params.stop, match_partial=True)
        return Completion(token_ids, stable_text[:end], reasoning, None)

    def finish_completion(
        self, token_ids: list[int], params: SamplingParams, prompt_suffix: str | None = None
    ) -> Completion:
        """Apply the rule to a whole rollout, which may have continued after a stop string."""

        def is_stopped(length: int) -> bool:
            completion = self.check_completion(token_ids[:length], params, prompt_suffix)
            return completion.finish_reason == "stop"

        last_index = len(token_ids) - 1
        if params.stop and last_index and is_stopped(last_index):
            token_ids = token_ids[: bisect_left(range(last_index), True, lo=1, key=is_stopped)]
        return self.check_completion(token_ids, params, prompt_suffix, is_last=True)

    def _decode_answer(
        self, token_ids: list[int], params: SamplingParams, prompt_suffix: str | None
    ) -> tuple[str, str]:
        """Return the reasoning, and the text after it."""
        text = self.detokenizer.decode_tokens(token_ids, params.strip_leading_space)
        parser = self.reasoning_parser
        return parser.split_reasoning(text, prompt_suffix) if parser else ("", text)

    def _find_special_stop_tokens(
        self, token_ids: list[int], stop: Sequence[str]
    ) -> list[tuple[int, str]]:
        """Return the index and the content of each special token that a stop string contains."""
        skipped_tokens = self.detokenizer.skipped_tokens
        stop_ids = {
            token_id
            for token_id in skipped_tokens.keys() & token_ids
            if any(skipped_tokens[token_id] in string for string in stop)
        }
        indices = range(len(token_ids) if stop_ids else 0)
        return [(i, skipped_tokens[token_ids[i]]) for i in indices if token_ids[i] in stop_ids]


def find_stop_index(
    text: str,
    special_tokens: Sequence[tuple[int, str]],
    stop: Sequence[str],
    match_partial: bool = False,
) -> int | None:
    """Return the index in `text` at which the first stop string begins.

    Stop strings are also matched with `special_tokens`, as (index, content), inserted in `text`.
    With `match_partial`, the beginning of a stop string at the end of the text matches instead.
    """
    indices = _find_matches(text, stop, match_partial)
    if special_tokens:
        text_indices = list(range(len(text) + 1))
        for index, token in reversed(special_tokens):
            text = text[:index] + token + text[index:]
            text_indices[index:index] = [index] * len(token)
        special_stop = [s for s in stop if any(token in s for _, token in special_tokens)]
        indices += [text_indices[i] for i in _find_matches(text, special_stop, match_partial)]
    return min(indices, default=None)


def _find_matches(text: str, stop: Sequence[str], match_partial: bool) -> list[int]:
    if match_partial:
        return [len(text) - n for s in stop for n in range(1, len(s)) if text.endswith(s[:n])]
    return [text.index(string) for string in stop if string in text]
