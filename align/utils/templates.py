"""Template filling, special-token escaping and truncation of user-supplied text."""

import re
from collections.abc import Mapping
from typing import Any

lazy from transformers import PreTrainedTokenizerBase

# An upper bound on any tokenizer's mean token length: text beyond it need not be tokenized.
MAX_CHARACTERS_PER_TOKEN = 32
TEMPLATE_SYNTAX = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")


def parse_template(template: str) -> list[tuple[str, str | None]]:
    """Return pairs of literal text and the field name after it, which is None in the last pair.

    A name is all the text between two braces. `{{`, `}}` and `{}` are literal. Raises ValueError
    if a brace is unmatched.
    """
    parts: list[tuple[str, str | None]] = []
    literal = ""
    position = 0
    for match in TEMPLATE_SYNTAX.finditer(template):
        literal += template[position : match.start()]
        position = match.end()
        if match[1]:
            parts.append((literal, match[1]))
            literal = ""
        elif len(match[0]) == 1:
            raise ValueError(f"the {match[0]!r} at index {match.start()} is unmatched")
        else:
            literal += "{}" if match[0] == "{}" else match[0][0]
    return [*parts, (literal + template[position:], None)]


def get_field_names(template: str) -> list[str]:
    return [name for _, name in parse_template(template) if name is not None]


def fill_template(template: str, fields: Mapping[str, Any]) -> str:
    """Replace each field with its value. None renders as empty."""
    return "".join(
        literal + ("" if name is None or fields[name] is None else str(fields[name]))
        for literal, name in parse_template(template)
    )


def to_python_expression(template: str) -> str:
    """Return Python code that fills the template from a dict of strings named `row`."""
    terms = []
    for literal, name in parse_template(template):
        if literal:
            terms.append(repr(literal))
        if name is not None:
            terms.append(f"row[{name!r}]")
    return " + ".join(terms)


class SpecialTokenEscaper:
    """Inserts a zero-width space into special tokens in text, so that they tokenize as text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        # Qwen's chat templates also emit tokens that are not marked special, such as <tool_call>.
        template = str(tokenizer.chat_template)
        patterns = [
            re.escape(token.content)
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or (token.content.startswith(("<", "[")) and token.content in template)
        ]
        self.pattern = re.compile("|".join(patterns) or "(?!)")

    def __call__(self, value: Any) -> str:
        text = "" if value is None else str(value)
        return self.pattern.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)


def drop_last_tokens(tokenizer: PreTrainedTokenizerBase, text: str, count: int) -> str:
    """Return the text without its last `count` tokens."""
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    offsets = encoding["offset_mapping"]
    return text[: min(offsets[-count][0], len(text) - 1)] if count < len(offsets) else ""
