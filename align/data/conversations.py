"""TRL's conversational format: a list of messages, each with a `role` and a `content`."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from align.errors import UserError
from reward_models.interface import Message
from reward_models.messages import SYSTEM_ROLES, find_user_indices

Source = str | list[Message]  # the value of data.source_column in an example

ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
SERIALIZED_PATTERN = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
PLAIN_TEXT_HINT = "If the column is plain text, set data.conversational=false."
FORMAT_EXAMPLE = '[{"role": "user", "content": "..."}]'


def detect_conversations(values: Iterable[Any]) -> bool:
    """Return whether a column holds any list, or mostly messages that are serialized as text."""
    present_count = serialized_count = 0
    for value in filter(None, values):
        if isinstance(value, list):
            return True
        present_count += 1
        serialized_count += _is_serialized(value)
    return 2 * serialized_count > present_count


def parse_conversation(value: Any) -> list[Message]:
    """Return a prompt's messages, with text as every `content`. Raises ValueError.

    Text that is not a JSON list of messages is one user message.
    """
    if not value:
        return []
    messages = _parse_messages(value) if _is_messages(value) else [make_message("user", value)]
    if not any(message["role"] == "user" for message in messages):
        raise ValueError("it has no user message. Add one, or remove the row.")
    if (role := messages[-1]["role"]) not in ("user", "tool"):
        raise ValueError(
            f"its last message has role={role}, and a prompt must end with a user or tool message. "
            "Remove that message or, if it is a target, move it to data.reference_column."
            + (f" {PLAIN_TEXT_HINT}" if isinstance(value, str) else "")
        )
    return messages


def make_message(role: str, content: Any) -> Message:
    if not isinstance(content, str):
        raise ValueError(f"it must be text, or a list of messages such as {FORMAT_EXAMPLE}.")
    return {"role": role, "content": content}


def get_target_text(row: Mapping[str, Any], column: str | None) -> str:
    """Return a row's target, which may be one assistant message, or "" if it has none."""
    target = row.get(column or "") or ""
    if not (isinstance(target, list) or _is_serialized_reply(target)):
        return str(target)
    try:
        match _parse_messages(target):
            case [{"role": "assistant", "content": text}]:
                return text
    except ValueError:
        pass
    raise UserError(f"{column} must be text or one assistant message, not {target!r:.60}.")


def get_source_text(source: Source) -> str:
    """Return a text itself, or a conversation's last user message."""
    if isinstance(source, str):
        return source
    return source[find_user_indices(source)[-1]]["content"] if source else ""


def add_system_prompt(messages: list[Message], system_prompt: str) -> list[Message]:
    """A conversation's own system message takes precedence, and an empty prompt adds none."""
    if not system_prompt or messages[0]["role"] in SYSTEM_ROLES:
        return messages
    return [make_message("system", system_prompt), *messages]


def _is_serialized(value: Any) -> bool:
    return isinstance(value, str) and bool(SERIALIZED_PATTERN.match(value))


def _is_serialized_reply(value: Any) -> bool:
    return _is_serialized(value) and '"assistant"' in value


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) or _is_serialized(value)


def _parse_messages(value: Any) -> list[Message]:
    if isinstance(value, str):
        try:
            # A JSON escape can produce an unpaired surrogate, which a tokenizer rejects.
            text = json.dumps(json.loads(value), ensure_ascii=False)
            value = json.loads(text.encode(errors="replace"))
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"it is not valid JSON ({error}). Write it with json.dumps. {PLAIN_TEXT_HINT}"
            ) from error
    return [_parse_message(message, number) for number, message in enumerate(value, start=1)]


def _parse_message(message: Any, number: int) -> Message:
    if not isinstance(message, Mapping) or "role" not in message:
        raise ValueError(f"it must be text, or a list of messages such as {FORMAT_EXAMPLE}.")
    # Arrow gives every message the keys of all the others, with None.
    fields = {key: value for key, value in message.items() if value is not None}
    if (role := fields.get("role")) not in ROLES:
        raise ValueError(f"message {number} has role={role!r:.40}. Use one of {', '.join(ROLES)}.")
    content = fields.get("content", "" if "tool_calls" in fields else None)
    if isinstance(content, list):
        content = "".join(_get_part_text(part, number) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"message {number} has content={content!r:.40}. Write it as a string.")
    return fields | {"content": content}


def _get_part_text(part: Any, number: int) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ValueError(
        f"message {number} has the content part {part!r:.60}. Only text parts are supported, as in "
        '{"type": "text", "text": "..."}.'
    )
