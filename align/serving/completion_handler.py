"""One HTTP request's life cycle in the engine, and its response in OpenAI's format.

Everything here runs on the event loop, except the `on_output` callback and long serializations.
"""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from align.engine.detokenizer import Detokenizer
from align.engine.llm_engine import LLMEngine
from align.engine.request import GenerationRequest
from align.serving.input_processor import ProcessedRequest
from align.serving.logprobs import LogprobsFormatter
from align.serving.metrics import ServerMetrics
from align.serving.protocol import ApiError, ChatCompletionRequest

DONE_EVENT = "data: [DONE]\n\n"

_disconnect_tasks: set[asyncio.Task[None]] = set()  # the loop holds only weak references to tasks


class OutputDelta(NamedTuple):
    choice: GenerationRequest
    text: str
    is_last: bool
    token_count: int  # of the choice at that time. The engine may be ahead of the event loop


class CompletionHandler:
    def __init__(
        self, processed: ProcessedRequest, engine: LLMEngine, metrics: ServerMetrics
    ) -> None:
        self.processed = processed
        self.scheduler = engine.scheduler
        self.metrics = metrics
        self.builder = ResponseBuilder(processed, engine.model_runner.stop_rule.detokenizer)
        self.start_time = time.perf_counter()
        self.deltas: asyncio.Queue[OutputDelta | None] = asyncio.Queue()

    async def create_response(self, raw_request: Request) -> Response:
        loop = asyncio.get_running_loop()
        put_delta = self.deltas.put_nowait

        def on_output(choice: GenerationRequest, delta_text: str, is_last: bool) -> None:
            if not choice.is_aborted:
                delta = OutputDelta(choice, delta_text, is_last, len(choice.output_token_ids))
                loop.call_soon_threadsafe(put_delta, delta)

        for choice in self.processed.choices:
            choice.on_output = on_output
        self.scheduler.add_requests(self.processed.choices)
        _disconnect_tasks.add(task := asyncio.create_task(self._handle_disconnect(raw_request)))
        task.add_done_callback(_disconnect_tasks.discard)
        if self.processed.request.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(
                self._stream_events(), media_type="text/event-stream", headers=headers
            )
        try:
            async for _ in self._iterate_deltas():
                pass
        except ApiError as error:
            return JSONResponse(error.body, error.status)
        if self.builder.logprobs_formatters:  # up to a million entries
            return await asyncio.to_thread(lambda: JSONResponse(self.builder.build_full_response()))
        return JSONResponse(self.builder.build_full_response())

    async def _handle_disconnect(self, raw_request: Request) -> None:
        """ASGI reports a disconnect when the client closes, and also after a complete response."""
        try:
            while (await raw_request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self.scheduler.abort_requests(self.processed.choices)
            self.deltas.put_nowait(None)
            self._record_metrics()

    def _record_metrics(self) -> None:
        finish_reasons = {choice.finish_reason for choice in self.processed.choices}
        status = 500 if "failed" in finish_reasons else 499 if None in finish_reasons else 200
        self.metrics.requests.labels(status).inc()
        self.metrics.tokens.labels("prompt").inc(self.processed.prompt_token_count)
        self.metrics.tokens.labels("answer").inc(self.processed.completion_token_count)
        if status == 200:
            self.metrics.latency.observe(time.perf_counter() - self.start_time)

    async def _iterate_deltas(self) -> AsyncIterator[OutputDelta]:
        unfinished_count = len(self.processed.choices)
        while unfinished_count and (delta := await self.deltas.get()):
            if delta.choice.finish_reason == "failed":
                raise ApiError(500, "Generation failed; the server's log has the cause. Retry.")
            unfinished_count -= delta.is_last
            yield delta

    async def _stream_events(self) -> AsyncIterator[str]:
        yield self.builder.format_role_events()
        try:
            async for delta in self._iterate_deltas():
                yield self.builder.format_delta_events(delta)
            yield self.builder.format_final_events()
        except ApiError as error:
            yield _format_event(error.body)


class ResponseBuilder:
    def __init__(self, processed: ProcessedRequest, detokenizer: Detokenizer) -> None:
        self.processed = processed
        request = processed.request
        self.is_chat = isinstance(request, ChatCompletionRequest)
        self.started_choices: set[GenerationRequest] = set()
        self.logprobs_formatters = {
            choice: LogprobsFormatter(choice, detokenizer, self.is_chat)
            for choice in processed.choices
            if choice.logprobs is not None
        }
        self.include_usage = bool(request.stream_options and request.stream_options.include_usage)
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self.shared_fields = {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self.is_chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
            **processed.extra_fields,
        }

    def build_full_response(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": "assistant", "refusal": None}
        choices = [
            self._build_choice(c, c.output_text, c.finish_reason, c.reasoning, **fields)
            | {"logprobs": self._format_logprobs(c, len(c.output_token_ids))}
            for c in self.processed.choices
        ]
        return self.shared_fields | {"choices": choices, "usage": self._build_usage()}

    def format_role_events(self) -> str:
        choices = self.processed.choices if self.is_chat else []
        return "".join(self._format_chunk(choice, "", None, role="assistant") for choice in choices)

    def format_delta_events(self, delta: OutputDelta) -> str:
        """As in vLLM, a token without text has a chunk too, so the stream does not look stalled."""
        choice = delta.choice
        reasoning = ""
        if (delta.text or delta.is_last) and choice not in self.started_choices:
            reasoning = choice.reasoning
            self.started_choices.add(choice)
        logprobs = self._format_logprobs(choice, delta.token_count)
        events = ""
        if delta.text or reasoning or logprobs or not delta.is_last:
            events += self._format_chunk(
                choice, delta.text, None, reasoning=reasoning, logprobs=logprobs
            )
        if delta.is_last:
            events += self._format_chunk(choice, "", choice.finish_reason)
        return events

    def format_final_events(self) -> str:
        usage = _format_event(self.shared_fields | {"choices": [], "usage": self._build_usage()})
        return usage + DONE_EVENT if self.include_usage else DONE_EVENT

    def _format_logprobs(
        self, choice: GenerationRequest, token_count: int
    ) -> dict[str, Any] | None:
        formatter = self.logprobs_formatters.get(choice)
        return formatter.format_new_tokens(token_count) if formatter else None

    def _format_chunk(
        self, choice: GenerationRequest, text: str, finish_reason: str | None, **fields: Any
    ) -> str:
        choices = [self._build_choice(choice, text, finish_reason, **fields)]
        usage = {"usage": None} if self.include_usage else {}
        return _format_event({**self.shared_fields, "choices": choices, **usage})

    def _build_choice(
        self,
        choice: GenerationRequest,
        text: str,
        finish_reason: str | None,
        reasoning: str = "",
        logprobs: dict[str, Any] | None = None,
        **fields: Any,
    ) -> dict[str, Any]:
        key = "delta" if self.processed.request.stream else "message"
        content: dict[str, Any] = {"reasoning_content": reasoning} if reasoning else {}
        if self.is_chat:
            content = {key: {**fields, "content": text, **content}}
        else:
            content["text"] = text
        index = self.processed.choices.index(choice)
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _build_usage(self) -> dict[str, int]:
        usage = {
            "prompt_tokens": self.processed.prompt_token_count,
            "completion_tokens": self.processed.completion_token_count,
        }
        return usage | {"total_tokens": sum(usage.values())}


def _format_event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"
