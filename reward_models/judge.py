"""`type: judge`: a language model behind an OpenAI-compatible endpoint rates each completion."""

import asyncio
import logging
import math
import re
from collections.abc import Sequence
from concurrent.futures import Future

import torch
from torch import Tensor

from align.errors import RewardError
from align.utils.templates import fill_template, get_field_names
from reward_models.background import get_event_loop
from reward_models.interface import RewardInput
from reward_models.judge_client import JudgeClient, RejectedInputError, Reply
from reward_models.messages import get_template_fields
from reward_models.service import quote_body
from reward_models.specs import JudgeSpec

logger = logging.getLogger(__name__)

NUMBER = r"(?:(?<![\w-])-)?(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
# A denominator is matched with its number, so that "7/10" and "7 out of 10" are 7.
RATING = re.compile(rf"({NUMBER})(?:[\s*]*(?:/|out of)[\s*]*{NUMBER})?", re.IGNORECASE)
# The judge's tokenizer is unknown. These are the forms of special tokens in common chat templates.
CHAT_MARKUP = (
    r"<[|｜][^\s<>]{1,64}>|<\w{1,64}\|>|</?(?:s|bos|eos|think)>|<(?:start|end)_of_turn>"
    r"|\[/?(?:INST|SYSTEM_PROMPT)\]|<</?SYS>>"
)


def parse_score(reply: Reply, spec: JudgeSpec) -> float:
    """Return the reply's score, or NaN if it has no valid one."""
    text = (reply.message.content or "").rpartition("</think>")[2].strip()
    text = text.replace("\N{MINUS SIGN}", "-")
    # In unfinished text, the last number is not the rating.
    is_truncated = reply.finish_reason == "length" and not RATING.fullmatch(text)
    if is_truncated or text.startswith("<think>"):
        return math.nan
    try:
        score = float(re.findall(spec.pattern or RATING, text)[-1])
    except IndexError, ValueError:
        return math.nan
    low, high = spec.score_range or (-math.inf, math.inf)
    return score if low <= score <= high else math.nan


class JudgeReward:
    def __init__(self, spec: JudgeSpec, device: torch.device, dtype: torch.dtype) -> None:
        self.spec = spec
        self.client = JudgeClient(spec)
        self.field_names = set(get_field_names(spec.input))
        tag_names = set(re.findall(r"</([\w-]+)>", spec.input))
        patterns = [CHAT_MARKUP, *(rf"<\s*/?\s*{name}\s*>" for name in tag_names)]
        self.markup_start = re.compile(f"(?=(?:{'|'.join(patterns)})).", re.IGNORECASE)
        self.has_replied = False
        self.has_logged_missing_score = False

    def format_input(self, item: RewardInput) -> str:
        """Fill `input`. No value can contain a special token, or one of the template's tags."""
        values = get_template_fields(item)
        if unknown_names := self.field_names - values.keys():
            choices = ", ".join(sorted(values))
            raise RewardError(f"input uses {{{unknown_names.pop()}}}, not one of: {choices}.")
        fields = {
            name: self.markup_start.sub("\\g<0>\u200b", str(value))
            for name, value in values.items()
            if name in self.field_names and value is not None
        }
        return fill_template(self.spec.input, dict.fromkeys(self.field_names) | fields)

    def prepare_inputs(self, inputs: Sequence[RewardInput]) -> Future[list[Reply | RewardError]]:
        coroutine = self._request_replies([self.format_input(item) for item in inputs])
        return asyncio.run_coroutine_threadsafe(coroutine, get_event_loop("judges"))

    async def _request_replies(self, texts: list[str]) -> list[Reply | RewardError]:
        replies: dict[int, Reply | RewardError] = {}
        pending = enumerate(texts)

        async def run_worker() -> None:
            # A pool for each worker: a shared one scans all its connections for every request.
            async with self.client.open_session() as session:
                for index, text in pending:
                    try:
                        replies[index] = await self.client.request_reply(session, text)
                    except RejectedInputError as error:
                        replies[index] = error

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(self.spec.concurrency, len(texts))):
                    group.create_task(run_worker())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [replies[index] for index in range(len(texts))]

    def compute_scores(self, replies: list[Reply | RewardError]) -> Tensor:
        errors = [reply for reply in replies if isinstance(reply, RewardError)]
        self.has_replied |= len(errors) < len(replies)
        # A few rejections are due to their inputs. Otherwise the settings or the service are wrong.
        if len(errors) == len(replies) and (len(errors) > 1 or not self.has_replied):
            raise errors[0]
        scores = [parse_score(r, self.spec) if isinstance(r, Reply) else math.nan for r in replies]
        unscored = [r for r, score in zip(replies, scores, strict=True) if math.isnan(score)]
        if unscored and not self.has_logged_missing_score:
            self.has_logged_missing_score = True
            logger.info(
                f"The judge {self.spec.model} gave no score for {len(unscored)} of {len(replies)} "
                f"completions. The first: {self._describe_reply(unscored[0])}"
            )
        return torch.tensor(scores, dtype=torch.float64)

    def _describe_reply(self, reply: Reply | RewardError) -> str:
        if isinstance(reply, RewardError):
            return str(reply)
        if reply.finish_reason == "length":
            return "the reply is truncated. Raise max_tokens in generation_kwargs."
        quote = quote_body(self.spec, (reply.message.content or "").encode())
        return f"the reply has no valid score{quote}. Check input, pattern and score_range."
