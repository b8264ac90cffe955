"""The chat renderer, which training, evaluation, serving and exports share."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from align.config.schema import DEFAULT_CHAT_TEMPLATE_KWARGS, DataConfig
from align.errors import UserError
from align.utils.template_date import DATE_FORMAT, DEFAULT_DATE, freeze_template_date
from align.utils.templates import SpecialTokenEscaper

REASONING_START = "<think>"
REASONING_END = "</think>"
THINKING_VARIABLES = ("enable_thinking", "thinking")
PLACEHOLDER = "PARETO_ALIGN_CONTENT"  # locates a message's content in the rendered text
USER_MESSAGE = {"role": "user", "content": "text"}
# Prepended to a multimodal template that reads only lists of parts, and would omit a string.
CONTENT_PARTS_PRELUDE = (
    "{% set converted = namespace(messages=[]) %}{% for m in messages %}"
    "{% set parts = [{'type': 'text', 'text': m.content}] if m.content is string else m.content %}"
    "{% set converted.messages = converted.messages + [dict(m, content=parts)] %}"
    "{% endfor %}{% set messages = converted.messages %}"
)
RESERVED_NAMES = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *("conversations", "messages", "strftime_now"),
} - {"tools", "documents"}

Message = Mapping[str, Any]


class ChatRenderer:
    """Applies a tokenizer's chat template with the run's variables."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: DataConfig) -> None:
        if not tokenizer.chat_template:
            raise UserError(f"{tokenizer.name_or_path} has no chat template. Set data.chat=false.")
        self.tokenizer = tokenizer
        self.template = tokenizer.get_chat_template()
        self.escape = SpecialTokenEscaper(tokenizer)
        self.kwargs = config.resolved_chat_template_kwargs
        self.parses_reasoning = config.strip_reasoning and any(
            tag in self.template for tag in (REASONING_START, REASONING_END)
        )
        self.reads_clock = self.reads_variable("strftime_now")
        _reject_reserved_names(self.kwargs, "data.chat_template_kwargs")
        if not self._renders_placeholder([USER_MESSAGE | {"content": PLACEHOLDER}]):
            self.template = CONTENT_PARTS_PRELUDE + self.template
            if not self._renders_placeholder([USER_MESSAGE | {"content": PLACEHOLDER}]):
                self.template = tokenizer.get_chat_template()
        self.sample_prompt = self.render_messages([USER_MESSAGE])
        self.opens_reasoning = _ends_in_reasoning(self.sample_prompt)
        self.can_open_reasoning = self.parses_reasoning and _ends_in_reasoning(
            self.render_messages([USER_MESSAGE], dict.fromkeys(THINKING_VARIABLES, True))
        )
        self.requests_reasoning = self.opens_reasoning or any(
            self.kwargs.get(name) and self.reads_variable(name) for name in THINKING_VARIABLES
        )
        self._reject_unused_variables()
        if config.system:
            self._require_system_role()
        self.end_of_turn_id = self._find_end_of_turn_id() if config.stop_at_end_of_turn else None

    def render_messages(
        self,
        messages: Sequence[Message],
        overrides: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """Return the prompt's text. The caller escapes `messages`; `overrides` are a request's."""
        merged = self.kwargs | self._escape_overrides(overrides or {})
        kwargs: dict[str, Any] = {key: value for key, value in merged.items() if value is not None}
        try:
            text = self.tokenizer.apply_chat_template(
                [dict(message) for message in messages],
                chat_template=self._fix_date(kwargs.get("date_string")),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **kwargs,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"the model's chat template failed: {error}. Check the messages and "
                "chat_template_kwargs."
            ) from error
        return str(text)

    def strips_reasoning(self, prompt: str | None = None) -> bool:
        """Return whether the template has reasoning, and the prompt does not switch it off.

        `prompt` is the rendered prompt, if its variables differ from the run's.
        """
        prompt = prompt or self.sample_prompt
        if self.can_open_reasoning:
            return _ends_in_reasoning(prompt)
        return self.parses_reasoning and not prompt.rstrip().endswith(REASONING_END)

    def split_reasoning(self, text: str, prompt: str | None = None) -> tuple[str, str]:
        """Return a completion's reasoning and its answer, which is empty until the reasoning ends.

        `prompt` is as in `strips_reasoning`. An empty one is the run's, with no open block.
        """
        is_open = self.opens_reasoning if prompt is None else _ends_in_reasoning(prompt)
        has_block = is_open or text.lstrip().startswith(REASONING_START)
        if not (has_block and self.strips_reasoning(prompt)):
            return "", text
        reasoning, _, answer = text.partition(REASONING_END)
        return reasoning.lstrip().removeprefix(REASONING_START).strip(), answer.lstrip()

    def reads_variable(self, name: str) -> bool:
        return bool(re.search(rf"\b{re.escape(name)}\b", self.template))

    def build_export_template(self) -> str:
        """Return the chat template with the run's variables as its defaults."""
        defaults = "".join(
            f"{{% if {name} is undefined %}}"
            f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}{{% endif %}}"
            for name, value in self.kwargs.items()
            if isinstance(value, str | int | float) and self.reads_variable(name)
        )
        return defaults + self._fix_date(self.kwargs.get("date_string"))

    def _fix_date(self, date_string: Any) -> str:
        """Return the template with a constant for each read of the clock."""
        if date_string is None or not self.reads_clock:
            return self.template
        try:
            fixed_date = datetime.strptime(str(date_string), DATE_FORMAT).date()
        except ValueError as error:
            if not self.reads_variable("date_string"):
                raise UserError(
                    f"chat_template_kwargs.date_string={date_string!r} is not a date. "
                    "Write it like '26 Jul 2024'."
                ) from error
            fixed_date = DEFAULT_DATE  # the clock is only this template's fallback for date_string
        template = freeze_template_date(self.template, fixed_date)
        if "strftime_now(" in template:
            raise UserError(
                "the chat template calls strftime_now with a computed format, so its date cannot "
                "be fixed. Write the format as a string literal in the template."
            )
        return template

    def _escape_overrides(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        _reject_reserved_names(overrides, "chat_template_kwargs")
        for name, value in overrides.items():
            if not isinstance(value, str | int | float | None):
                raise UserError(f"chat_template_kwargs.{name} must be a string, number or boolean.")
        return {k: self.escape(v) if isinstance(v, str) else v for k, v in overrides.items()}

    def _reject_unused_variables(self) -> None:
        for name, value in self.kwargs.items():
            is_used = (
                self.reads_variable(name)
                or (name == "date_string" and self.reads_clock)
                or (name == "enable_thinking" and self.requests_reasoning)
            )
            if not is_used and value not in (None, DEFAULT_CHAT_TEMPLATE_KWARGS.get(name)):
                raise UserError(
                    f"data.chat_template_kwargs.{name}={value} would have no effect: the chat "
                    f"template of {self.tokenizer.name_or_path} has no such variable. Remove it."
                )

    def _renders_placeholder(self, messages: Sequence[Message]) -> bool:
        """Some templates raise an error for a message that they cannot read, and others omit it."""
        try:
            return PLACEHOLDER in self.render_messages(messages)
        except UserError:
            return False

    def _require_system_role(self) -> None:
        if not self._renders_placeholder(
            [{"role": "system", "content": PLACEHOLDER}, USER_MESSAGE]
        ):
            raise UserError(
                f"data.system is set, but the chat template of {self.tokenizer.name_or_path} takes "
                "no system message. Move its text to the start of data.template."
            )

    def _find_end_of_turn_id(self) -> int | None:
        """Return the added token that follows an assistant message, if there is one."""
        added_tokens = self.tokenizer.get_added_vocab()
        turn = [USER_MESSAGE, {"role": "assistant", "content": PLACEHOLDER}]
        # Some templates end a turn only with the header of the next one.
        for messages in (turn, [*turn, USER_MESSAGE]):
            suffix = self.render_messages(messages, add_generation_prompt=False).partition(
                PLACEHOLDER
            )[2]
            if matches := [token for token in added_tokens if suffix.lstrip().startswith(token)]:
                return added_tokens[max(matches, key=len)]
        return None


class ChatMarkupDetector:
    """Distinguishes a rendered chat prompt from a text that only mentions special tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.pattern = SpecialTokenEscaper(tokenizer).pattern
        self.bos_token = str(tokenizer.bos_token or "")
        self.prompt_suffix = ""
        if tokenizer.chat_template:
            with suppress(TemplateError, TypeError, ValueError):  # unused with data.chat=false
                messages = [USER_MESSAGE | {"content": PLACEHOLDER}]
                text = tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True
                )
                self.prompt_suffix = str(text).partition(PLACEHOLDER)[2].strip()

    def is_rendered_prompt(self, text: str) -> bool:
        """Return whether a text with two special tokens starts or ends as a chat prompt does."""
        if len(self.pattern.findall(text)) < 2:
            return False
        text = text.strip().removeprefix(self.bos_token)  # <s> alone is also an HTML tag
        has_suffix = bool(self.prompt_suffix) and text.endswith(self.prompt_suffix)
        return has_suffix or bool(self.pattern.match(text))


def _reject_reserved_names(kwargs: Mapping[str, Any], parameter: str) -> None:
    if names := sorted(kwargs.keys() & RESERVED_NAMES):
        raise UserError(f"{parameter}.{names[0]} is not a chat template variable. Remove it.")


def _ends_in_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(REASONING_START)
