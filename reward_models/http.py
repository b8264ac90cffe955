"""`type: http`: scores from a web service. docs/rewards.md specifies the protocol."""

import json
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor
from urllib3 import BaseHTTPResponse, PoolManager, Retry
from urllib3.exceptions import HTTPError, InvalidHeader, MaxRetryError, NewConnectionError
from urllib3.exceptions import TimeoutError as HTTPTimeoutError

from align.errors import RewardError
from reward_models.background import submit_call
from reward_models.interface import RewardInput
from reward_models.service import (
    MAX_BACKOFF_SECONDS,
    RETRYABLE_STATUSES,
    format_status,
    make_headers,
    make_retry_error,
    quote_body,
)
from reward_models.specs import HttpSpec

MAX_RESPONSE_BYTES = 2**20


class ScoreResponse(BaseModel, strict=True):
    scores: list[float | None]


class HttpReward:
    def __init__(self, spec: HttpSpec, device: torch.device, dtype: torch.dtype) -> None:
        self.spec = spec
        self.pool = PoolManager(headers=make_headers(spec), timeout=spec.timeout, retries=False)

    def prepare_inputs(self, inputs: Sequence[RewardInput]) -> Future[list[float | None]]:
        return submit_call(self._request_batches, inputs)

    def _request_batches(self, inputs: Sequence[RewardInput]) -> list[float | None]:
        size = self.spec.batch_size
        batches = (inputs[start : start + size] for start in range(0, len(inputs), size))
        return [score for batch in batches for score in self._request_scores(batch)]

    def compute_scores(self, scores: list[float | None]) -> Tensor:
        return torch.tensor([math.nan if s is None else s for s in scores], dtype=torch.float64)

    def _request_scores(self, inputs: Sequence[RewardInput]) -> list[float | None]:
        if missing_columns := [name for name in self.spec.columns if name not in inputs[0].columns]:
            choices = ", ".join(inputs[0].columns)
            raise RewardError(f"columns includes {missing_columns[0]}, not one of: {choices}.")
        request = {
            "prompts": [item.prompt for item in inputs],
            "sources": [item.source for item in inputs],
            "completions": [item.completion for item in inputs],
            "columns": {
                name: [item.columns[name] for item in inputs] for name in self.spec.columns
            },
        }
        body = self._post_with_retries(json.dumps(request, default=str).encode())
        try:
            scores = ScoreResponse.model_validate_json(body).scores
        except ValidationError:
            raise RewardError(
                f'{self.spec.url} must return JSON like {{"scores": [0.5, null]}}'
                f"{quote_body(self.spec, body)}."
            ) from None
        if len(scores) != len(inputs):
            raise RewardError(
                f"{self.spec.url} returned {len(scores)} scores for {len(inputs)} completions. "
                "Return one for each, with null for a missing score."
            )
        return scores

    def _post_with_retries(self, request: bytes) -> bytes:
        # urllib3's retry loop neither retries a truncated body nor limits an error body's size.
        retry = Retry(
            self.spec.retries,
            backoff_factor=self.spec.backoff,
            backoff_max=MAX_BACKOFF_SECONDS,
            retry_after_max=MAX_BACKOFF_SECONDS,
        )
        while True:
            response = None
            try:
                response = self.pool.request(
                    "POST", self.spec.url, request, redirect=False, preload_content=False
                )
                body = self._read_body(response)
            except HTTPError as error:
                message = self._format_error(error)
            else:
                if response.status == 200:
                    return body
                message = format_status(self.spec, response.status, body)
                if response.status not in RETRYABLE_STATUSES:
                    raise RewardError(f"{self.spec.url} {message}")
            try:
                retry = retry.increment()
                retry.sleep(response)
            except InvalidHeader:  # a Retry-After that is neither seconds nor a date
                retry.sleep()
            except MaxRetryError:
                raise make_retry_error(self.spec, message) from None

    def _read_body(self, response: BaseHTTPResponse) -> bytes:
        """A socket timeout restarts with every byte, so the whole body also has a deadline."""
        body = b""
        deadline = time.monotonic() + self.spec.timeout
        with closing(response):
            while chunk := response.read1(2**16, decode_content=False):
                body += chunk
                if len(body) > MAX_RESPONSE_BYTES:
                    raise RewardError(
                        f"{self.spec.url} returned over {MAX_RESPONSE_BYTES} bytes. "
                        "Make it return only the scores, or lower batch_size."
                    )
                if time.monotonic() > deadline:
                    raise HTTPTimeoutError
        return body

    def _format_error(self, error: HTTPError) -> str:
        if isinstance(error, NewConnectionError):
            return "cannot be reached. Check url, and that the service is running."
        if isinstance(error, HTTPTimeoutError):
            return f"exceeded timeout={self.spec.timeout:g} s. Raise timeout, or lower batch_size."
        cause = f"{type(error).__name__}{quote_body(self.spec, str(error).encode())}"
        return f"failed with {cause}. Check url, and the service's log."
