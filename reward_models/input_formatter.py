"""Converts a `RewardInput` to a classifier's token ids, identically in training and in scoring."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from align.errors import RewardError
from align.utils.template_date import freeze_template_date
from align.utils.templates import (
    MAX_CHARACTERS_PER_TOKEN,
    SpecialTokenEscaper,
    drop_last_tokens,
    fill_template,
    get_field_names,
)
from reward_models.interface import RewardInput
from reward_models.messages import (
    drop_oldest_turns,
    find_turn_starts,
    get_messages,
    get_template_fields,
    replace_messages,
    replace_source,
)
from reward_models.model_runner import Encoding
from reward_models.specs import DEFAULT_INPUT

# The key of the templates in a trained model's config.json, so that they ship with its weights.
INPUT_CONFIG_KEY = "objective_input"
BUILTIN_FIELDS = ("prompt", "source", "completion")
WINDOW_OVERLAP = 0.25  # the fraction of a window's source tokens that the next one repeats


class RewardInputFormatter:
    def __init__(
        self,
        templates: Sequence[str] | None,
        tokenizer: Any,
        max_tokens: int,
        truncates_text: bool = False,
    ) -> None:
        """Without `templates`, use the chat template, on the whole conversation.

        A source that ends a template is truncated by the tokenizer, as in a direct call. Elsewhere,
        or with `truncates_text`, it is shortened as text and tokenized again.
        """
        self.chat_template = (
            freeze_template_date(tokenizer.get_chat_template()) if templates is None else None
        )
        self.templates = templates = templates or DEFAULT_INPUT
        self.tokenizer = tokenizer
        self.max_tokens = max_tokens
        source_indices = [i for i, text in enumerate(templates) if text.endswith("{source}")]
        self.truncation = None
        if source_indices and not truncates_text and "".join(templates).count("{source}") == 1:
            self.truncation = ("only_first", "only_second")[source_indices[-1]]
            tokenizer.truncation_side = "right"
        self.escape = SpecialTokenEscaper(tokenizer)
        try:
            self.field_names = {name for text in templates for name in get_field_names(text)}
        except ValueError as error:
            raise RewardError(f"input: {error}. Write a literal brace twice.") from error
        if "completion" not in self.field_names:
            raise RewardError("input must contain {completion}, or the score cannot depend on it.")

    def encode_inputs(self, inputs: Sequence[RewardInput]) -> tuple[Encoding, int]:
        """Return the encoding and the count of inputs that were truncated."""
        encoding = {key: list(values) for key, values in self._tokenize_inputs(inputs).items()}
        long_indices = [
            index for index, ids in enumerate(encoding["input_ids"]) if len(ids) > self.max_tokens
        ]
        for index in long_indices:
            for key, (values,) in self._truncate_input(inputs[index]).items():
                encoding[key][index] = values
        return encoding, len(long_indices)

    def encode_windows(self, inputs: Sequence[RewardInput]) -> tuple[Encoding, list[int]]:
        """Split long sources into windows. Return all windows, and the count for each input."""
        whole_encoding = self._tokenize_inputs(inputs)
        encoding: dict[str, list[Sequence[int]]] = {key: [] for key in whole_encoding}
        window_counts = []
        for index, item in enumerate(inputs):
            windows: Encoding = {key: [values[index]] for key, values in whole_encoding.items()}
            if len(windows["input_ids"][0]) > self.max_tokens:
                if (source_budget := self._get_source_budget(item)) <= 0:
                    raise self._make_length_error(item)
                windows = self._tokenize_inputs(
                    [item],
                    truncation="only_first",
                    max_length=self.max_tokens,
                    stride=int(WINDOW_OVERLAP * source_budget),
                    return_overflowing_tokens=True,
                )
            for key, values in encoding.items():
                values.extend(windows[key])
            window_counts.append(len(windows["input_ids"]))
        return encoding, window_counts

    def _fill_templates(self, item: RewardInput) -> list[str]:
        values = get_template_fields(item)
        # A column this long cannot fit, so its remainder need not be tokenized to detect that.
        max_characters = self.max_tokens * MAX_CHARACTERS_PER_TOKEN
        fields = self.tokenizer.special_tokens_map | {
            name: self.escape(values[name])[: None if name in BUILTIN_FIELDS else max_characters]
            for name in self.field_names & values.keys()
        }
        if unknown_names := self.field_names - fields.keys():
            choices = ", ".join(sorted({*values, *fields}))
            raise RewardError(f"input uses {{{unknown_names.pop()}}}, not one of: {choices}.")
        return [fill_template(template, fields) for template in self.templates]

    def _render_chat(self, item: RewardInput) -> str:
        messages = [
            message | {"content": self.escape(message["content"])}
            for message in (*get_messages(item), {"role": "assistant", "content": item.completion})
        ]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, chat_template=self.chat_template
            )
        except (TemplateError, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise RewardError(
                f"the chat template of {self.tokenizer.name_or_path} fails on the turns {roles}: "
                f"{error}. Set `input` to the format that its model card gives."
            ) from error

    def _tokenize_inputs(self, inputs: Sequence[RewardInput], **options: Any) -> Encoding:
        if self.chat_template:
            segments = [list(map(self._render_chat, inputs))]
        else:
            segments = list(map(list, zip(*map(self._fill_templates, inputs), strict=True)))
        return self.tokenizer(
            *segments,
            add_special_tokens=not self.chat_template,  # a chat template emits its own
            return_attention_mask=True,
            verbose=False,
            **options,
        )

    def _get_source_budget(self, item: RewardInput) -> int:
        """Return how many tokens of max_tokens remain for {source}."""
        encoding = self._tokenize_inputs([item._replace(source="")])
        return self.max_tokens - len(encoding["input_ids"][0])

    def _truncate_input(self, item: RewardInput) -> Encoding:
        """Drop a conversation's oldest turns until it fits max_tokens, and then cut its source."""
        while "prompt" in self.field_names and len(find_turn_starts(get_messages(item))) > 1:
            item = replace_messages(item, drop_oldest_turns(get_messages(item), 1))
            encoding = self._tokenize_inputs([item])
            if len(encoding["input_ids"][0]) <= self.max_tokens:
                return encoding
        return self._truncate_source(item)

    def _truncate_source(self, item: RewardInput) -> Encoding:
        """Return the encoding of one input, with only its source truncated to fit max_tokens."""
        if self.truncation and self._get_source_budget(item) > 0:
            return self._tokenize_inputs(
                [item], truncation=self.truncation, max_length=self.max_tokens
            )
        encoding = self._tokenize_inputs([item])
        while (excess_tokens := len(encoding["input_ids"][0]) - self.max_tokens) > 0:
            if not item.source:
                raise self._make_length_error(item)
            item = replace_source(
                item, drop_last_tokens(self.tokenizer, item.source, excess_tokens)
            )
            encoding = self._tokenize_inputs([item])
        return encoding

    def _make_length_error(self, item: RewardInput) -> RewardError:
        return RewardError(
            f"the input for {item.completion!r:.40} exceeds max_tokens={self.max_tokens} "
            f"of {self.tokenizer.name_or_path} even without its source. Raise max_tokens, "
            "shorten the completions, or refer to the source as {source} in `input`."
        )
