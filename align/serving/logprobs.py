"""A choice's log-probabilities, in the formats of OpenAI's two endpoints.

As in vLLM, every sampled token has an entry, including the one that ended the completion.
"""

import codecs
from typing import Any

from align.engine.detokenizer import Detokenizer
from align.engine.request import GenerationRequest, TokenLogprobs

MIN_LOGPROB = -9999.0  # OpenAI's value for a probability of 0, since JSON has no infinity


class LogprobsFormatter:
    """Formats each token of one choice once, so that a stream's chunks add up to a response."""

    def __init__(self, choice: GenerationRequest, detokenizer: Detokenizer, is_chat: bool) -> None:
        self.choice = choice
        self.detokenizer = detokenizer
        self.is_chat = is_chat
        self.token_count = 0
        self.text_offset = 0
        self.utf8_decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def format_new_tokens(self, token_count: int) -> dict[str, Any] | None:
        """Return the entries from the previous call's `token_count` to this one, if any."""
        indices = range(self.token_count, token_count)
        self.token_count = token_count
        if not indices:
            return None
        rows = [self._format_candidates(self.choice.output_logprobs[i], i) for i in indices]
        if self.is_chat:
            content = [sampled | {"top_logprobs": top} for sampled, *top in rows]
            return {"content": content, "refusal": None}
        return {
            "tokens": [sampled["token"] for sampled, *_ in rows],
            "token_logprobs": [sampled["logprob"] for sampled, *_ in rows],
            "top_logprobs": [
                {entry["token"]: entry["logprob"] for entry in (*top, sampled)}
                for sampled, *top in rows
            ],
            "text_offset": [self._advance_text_offset(sampled["bytes"]) for sampled, *_ in rows],
        }

    def _format_candidates(self, candidates: TokenLogprobs, index: int) -> list[dict[str, Any]]:
        is_start_of_text = index == 0 and self.choice.sampling_params.strip_leading_space
        return [
            self._format_token(token_id, max(logprob, MIN_LOGPROB), is_start_of_text)
            for token_id, logprob in zip(*candidates, strict=True)
        ]

    def _format_token(
        self, token_id: int, logprob: float, is_start_of_text: bool
    ) -> dict[str, Any]:
        if special_token := self.detokenizer.skipped_tokens.get(token_id):
            return {"token": special_token, "logprob": logprob, "bytes": None}
        token_bytes = self.detokenizer.decode_token_bytes(token_id, is_start_of_text)
        token = token_bytes.decode(errors="backslashreplace")
        return {"token": token, "logprob": logprob, "bytes": list(token_bytes)}

    def _advance_text_offset(self, token_bytes: list[int] | None) -> int:
        """Return the count of the complete characters before a token."""
        offset = self.text_offset
        self.text_offset += len(self.utf8_decoder.decode(bytes(token_bytes or ())))
        return offset
