"""Sends a judge's chat completion requests, with a deadline for each attempt and retries."""

import asyncio
import random
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Field, ValidationError
from urllib3 import Retry
from urllib3.exceptions import InvalidHeader
lazy import httpx2
lazy import openai

from align.errors import RewardError
from reward_models.service import (
    MAX_BACKOFF_SECONDS,
    RETRYABLE_STATUSES,
    format_status,
    make_headers,
    make_retry_error,
    quote_body,
)
from reward_models.specs import JudgeSpec

# The openai client takes other headers from OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and the like.
ALLOWED_HEADERS = ("host", "content-length", "accept", "user-agent")
# The causes include one input's length, or a content filter, which a retry cannot change.
REJECTION_STATUSES = (400, 413, 422)


class RejectedInputError(RewardError):
    pass


class ReplyMessage(BaseModel):
    content: str | None = None


class Reply(BaseModel):
    message: ReplyMessage
    finish_reason: str | None = None


class ChatResponse(BaseModel):
    choices: list[Reply] = Field(min_length=1)


def _parse_retry_after(value: str) -> float:
    """Return the seconds of a Retry-After header, or 0 if it is neither a number nor a date."""
    with suppress(ValueError):
        return max(0, float(value))
    with suppress(InvalidHeader, ValueError, OverflowError):
        return Retry().parse_retry_after(value)
    return 0


class JudgeClient:
    def __init__(self, spec: JudgeSpec) -> None:
        self.spec = spec
        self.headers = make_headers(spec)
        settings = {"model": spec.model, "temperature": 0} | spec.generation_kwargs
        self.settings = {key: value for key, value in settings.items() if value is not None}
        self.ssl_context = httpx2.create_ssl_context()  # reads SSL_CERT_FILE
        self.jitter = random.Random()  # the global generator may be a Python reward's

    def open_session(self) -> openai.AsyncOpenAI:
        """Return a client that sends nothing from the environment, except token_env's value."""
        http_client = httpx2.AsyncClient(
            trust_env=False,
            follow_redirects=False,
            verify=self.ssl_context,
            event_hooks={"request": [self._replace_headers]},
        )
        # Its timeout restarts with every byte, so request_reply sets the deadline and retries.
        return openai.AsyncOpenAI(
            base_url=self.spec.url,
            api_key="unused",
            timeout=None,
            max_retries=0,
            http_client=http_client,
        )

    async def _replace_headers(self, request: httpx2.Request) -> None:
        headers = {k: v for k, v in request.headers.items() if k in ALLOWED_HEADERS}
        request.headers = httpx2.Headers(headers | self.headers)

    async def request_reply(self, session: openai.AsyncOpenAI, text: str) -> Reply:
        spec = self.spec
        body: dict[str, Any] = self.settings | {"messages": [{"role": "user", "content": text}]}
        for attempt in range(spec.retries + 1):
            retry_after = 0.0
            try:
                async with asyncio.timeout(spec.timeout):
                    content = await session.post("/chat/completions", body=body, cast_to=bytes)
                return self._parse_response(content)
            except TimeoutError:
                message = (
                    f"exceeded timeout={spec.timeout:g} s. Raise timeout, or lower concurrency."
                )
            except openai.APIConnectionError as error:
                message = (
                    f"failed with {type(error.__cause__).__name__}. Check url, and that the "
                    "service is running."
                )
            except openai.APIStatusError as error:
                status = error.status_code
                message = format_status(spec, status, error.response.content)
                if status == 404:
                    message += f" url usually ends in /v1, and must serve model={spec.model}."
                if status in REJECTION_STATUSES:
                    raise RejectedInputError(f"{spec.url} {message}") from None
                if status < 500 and status not in RETRYABLE_STATUSES:
                    raise RewardError(f"{spec.url} {message}") from None
                retry_after = _parse_retry_after(error.response.headers.get("retry-after", ""))
            if attempt < spec.retries:
                backoff = spec.backoff * 2 ** min(attempt, 16) if attempt else 0
                # Without jitter, the requests of one rate limit would all return at once.
                delay = (retry_after or backoff) * self.jitter.uniform(1, 1.25)
                await asyncio.sleep(min(delay, MAX_BACKOFF_SECONDS))
        raise make_retry_error(spec, message)

    def _parse_response(self, content: bytes) -> Reply:
        try:
            return ChatResponse.model_validate_json(content).choices[0]
        except ValidationError:
            raise RejectedInputError(
                f"{self.spec.url} returned no chat completion{quote_body(self.spec, content)}. "
                "Set url to an OpenAI-compatible base URL, which usually ends in /v1."
            ) from None
