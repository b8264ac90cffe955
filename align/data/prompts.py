"""Converts rows to token ids: the prompt template, the chat template and truncation."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from align.config.schema import DataConfig
from align.data.chat import (
    REASONING_END,
    REASONING_START,
    USER_MESSAGE,
    ChatMarkupDetector,
    ChatRenderer,
)
from align.data.conversations import (
    add_system_prompt,
    get_source_text,
    make_message,
)
from align.data.readers import Row
from align.errors import UserError
from align.utils.templates import (
    MAX_CHARACTERS_PER_TOKEN,
    SpecialTokenEscaper,
    drop_last_tokens,
    fill_template,
    parse_template,
)
from reward_models.interface import Message
from reward_models.messages import (
    drop_oldest_turns,
    find_turn_starts,
    find_user_indices,
    format_transcript,
)

TOKENIZER_BATCH_CHARACTERS = 1_000_000  # a tokenizer's encodings are far larger than their ids


class Prompt(NamedTuple):
    token_ids_T: NDArray
    text: str  # without chat markup; of a conversation, its transcript
    source: str  # after truncation; of a conversation, its last user message
    is_truncated: bool  # it lost turns, or the end of its source
    row: Row
    messages: list[Message] | None = None  # None for a text without a system prompt
    is_conversational: bool = False
    dropped_turn_count: int = 0


def describe_dropped_turns(dropped_turn_counts: Iterable[int]) -> list[str]:
    """Return a line that counts the dropped turns, if there are any."""
    if not (counts := list(filter(None, dropped_turn_counts))):
        return []
    return [f"{len(counts)} conversations lost their oldest turns, {sum(counts)} turns in total"]


class PromptEncoder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, config: DataConfig, max_prompt_length: int
    ) -> None:
        """`max_prompt_length` is the model's context length minus the completion's."""
        self.renderer = ChatRenderer(tokenizer, config) if config.chat else None
        self.tokenizer = tokenizer
        self.config = config
        self.max_tokens = min(config.max_prompt_tokens, max_prompt_length)
        self.max_characters = self.max_tokens * MAX_CHARACTERS_PER_TOKEN
        self.escape = SpecialTokenEscaper(tokenizer)
        self.columns = config.prompt_columns
        self.chat_markup = None if config.allow_chat_markup else ChatMarkupDetector(tokenizer)

    def encode(self, rows: Sequence[Row]) -> list[Prompt]:
        return list(self.iterate_prompts(rows))

    def iterate_prompts(self, rows: Iterable[Row]) -> Iterator[Prompt]:
        for batch in self._batch_rows(rows):
            sources = [self._get_source(row)[: self.max_characters] for row in batch]
            token_ids = self._tokenize_texts(
                list(map(self._render_row, batch, sources, strict=True))
            )
            yield from map(self._truncate_prompt, batch, sources, token_ids, strict=True)

    def make_dummy_prompts(self, texts: Iterable[str]) -> list[Prompt]:
        """Return one prompt for each text, with that text in every column."""
        columns = [self.config.source_column, *self.columns]
        return self.encode([dict.fromkeys(columns, text) for text in texts])

    def find_invocation_tokens(self, prompts: Sequence[Prompt]) -> list[int]:
        """Return the tokens that end every prompt, from which a response-scope adapter is active.

        They are the assistant header or, without chat markup, the template's literal suffix.
        """
        if self.renderer:
            prefix = self.renderer.render_messages([USER_MESSAGE], add_generation_prompt=False)
            full_text = self.renderer.sample_prompt
            suffix = full_text.removeprefix(prefix) if full_text.startswith(prefix) else ""
        else:
            suffix, _ = parse_template(self.config.prompt_template)[-1]
        token_ids = self.tokenizer.encode(suffix, add_special_tokens=False)
        # The suffix's first tokens may merge with the end of a source.
        for prompt in prompts:
            while token_ids and prompt.token_ids_T[-len(token_ids) :].tolist() != token_ids:
                token_ids = token_ids[1:]
        if not token_ids:
            raise UserError(
                "lora.scope=response needs every prompt to end in the same invocation tokens. Use "
                "data.chat=true with a template that has an assistant header, end data.template "
                "with fixed text such as 'TL;DR:', or use lora.scope=all."
            )
        return token_ids

    def _batch_rows(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """Yield the rows of each tokenizer call. Reject a row that cannot fit after truncation."""
        batch = []
        character_count = 0
        for row in rows:
            other_length = sum(self._get_other_column_lengths(row).values())
            if other_length > self.max_characters:
                raise self._make_length_error(row)
            self._reject_rendered_prompt(row)
            batch.append(row)
            character_count += len(self.config.prompt_template) + other_length
            character_count += len(format_transcript(row[self.config.source_column]))
            if character_count >= TOKENIZER_BATCH_CHARACTERS:
                yield batch
                batch = []
                character_count = 0
        if batch:
            yield batch

    def _reject_rendered_prompt(self, row: Row) -> None:
        for column in self.columns:
            text = self._get_source(row) if column == self.config.source_column else row[column]
            if self.chat_markup and self.chat_markup.is_rendered_prompt(str(text)):
                raise UserError(
                    f"{column} holds a prompt that is already rendered with chat markup: "
                    f"{text!r:.60}. Special tokens in a column are encoded as plain text. "
                    "Keep only the user message's text in it (its `content`, in the conversational "
                    "format), and let data.chat=true add the markup. If the markup is meant as "
                    "text, set data.allow_chat_markup=true."
                )

    def _get_other_column_lengths(self, row: Row) -> dict[str, int]:
        source_column = self.config.source_column
        return {name: len(str(row[name])) for name in self.columns if name != source_column}

    def _make_length_error(self, row: Row) -> UserError:
        column = self.config.source_column
        lengths = self._get_other_column_lengths(row)
        detail = ""
        if longest := max(lengths, key=lengths.__getitem__, default=None):
            detail = f", with a {longest} of {lengths[longest]} characters"
        return UserError(
            f"a prompt exceeds {self.max_tokens} tokens however its {column} is truncated{detail}. "
            f"Its {column} begins {self._get_source(row)[:40]!r}. Shorten data.template or its "
            "other columns or the system prompt, raise data.max_prompt_tokens or, if the model's "
            "context length is the limit, lower ppo.max_new_tokens."
        )

    def _get_source(self, row: Row) -> str:
        return get_source_text(row[self.config.source_column])

    def _render_row(self, row: Row, source: str, dropped_turn_count: int = 0) -> str:
        messages = build_messages(self.config, row, source, dropped_turn_count, self.escape)
        return self.renderer.render_messages(messages) if self.renderer else messages[-1]["content"]

    def _tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        backend = self.tokenizer.backend_tokenizer
        backend.no_truncation()  # a tokenizer.json may enable truncation or padding
        backend.no_padding()
        # A chat template adds its own BOS.
        encodings = backend.encode_batch_fast(texts, add_special_tokens=not self.config.chat)
        return [encoding.ids for encoding in encodings]

    def _truncate_prompt(self, row: Row, source: str, token_ids: list[int]) -> Prompt:
        """Drop the fewest turns with which the prompt fits, and then the end of its source."""
        column = self.config.source_column

        def tokenize_prompt(turn_count: int) -> list[int]:
            return self._tokenize_texts([self._render_row(row, source, turn_count)])[0]

        dropped_count = 0
        if len(token_ids) > self.max_tokens and isinstance(row[column], list):
            counts = range(len(find_turn_starts(row[column])) - 1)
            dropped_count = bisect_left(
                counts, True, key=lambda count: len(tokenize_prompt(count)) <= self.max_tokens
            )
            token_ids = tokenize_prompt(dropped_count)
        while (excess_tokens := len(token_ids) - self.max_tokens) > 0:
            if occurrences := self.columns.count(column):
                source = drop_last_tokens(
                    self.tokenizer, source, math.ceil(excess_tokens / occurrences)
                )
            if not (occurrences and source):
                raise self._make_length_error(row)
            token_ids = tokenize_prompt(dropped_count)
        if not token_ids:
            raise UserError(f"a prompt has no tokens. Add text to data.template. Row: {row!r:.80}")
        messages = build_messages(self.config, row, source, dropped_count)
        is_conversational = bool(self.config.conversational) or isinstance(row[column], list)
        return Prompt(
            token_ids_T=np.array(token_ids, dtype=np.int32),
            text=format_transcript(messages) if is_conversational else messages[-1]["content"],
            source=source,
            is_truncated=dropped_count > 0 or source != self._get_source(row),
            row=row,
            messages=messages if is_conversational or len(messages) > 1 else None,
            is_conversational=is_conversational,
            dropped_turn_count=dropped_count,
        )


def build_messages(
    config: DataConfig,
    row: Row,
    source: str,
    dropped_turn_count: int = 0,
    escape: Callable[[Any], Any] = lambda value: value,
) -> list[Message]:
    """Return a row's conversation. `escape` applies to the row's values, and not to templates."""
    conversation = row[config.source_column]
    if isinstance(conversation, list):
        config = config.resolve_format(is_conversational=True)
        history = drop_oldest_turns(conversation, dropped_turn_count)
        messages = [_escape_message(message, escape) for message in history]
    else:
        messages = [make_message("user", source)]
    values = row | {config.source_column: source}
    fields = {column: escape(values[column]) for column in config.prompt_columns}
    last_user_message = messages[find_user_indices(messages)[-1]]
    last_user_message["content"] = fill_template(config.prompt_template, fields)
    return add_system_prompt(messages, fill_template(config.system or "", fields))


def _escape_message(message: Message, escape: Callable[[str], str]) -> Message:
    """An assistant's reasoning block keeps its tags, by which a chat template may remove it."""
    escaped = _map_texts(escape, message)
    if message["role"] == "assistant" and REASONING_END in message["content"]:
        for tag in (REASONING_START, REASONING_END):
            escaped["content"] = escaped["content"].replace(escape(tag), tag, 1)
    return escaped


def _map_texts(function: Callable[[str], str], value: Any) -> Any:
    """Return a copy with `function` applied to every string, such as a tool call's arguments."""
    if isinstance(value, dict):
        return {function(str(key)): _map_texts(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(function, item) for item in value]
    return function(value) if isinstance(value, str) else value
