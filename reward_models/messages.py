"""The turns and the transcript of a conversation, for both the policy's and a reward's input."""

from collections.abc import Sequence
from typing import Any

from reward_models.interface import Message, RewardInput

SYSTEM_ROLES = ("system", "developer")


def find_user_indices(messages: Sequence[Message]) -> list[int]:
    """Return the index at which each turn starts. A turn is a user message and its replies."""
    return [index for index, message in enumerate(messages) if message["role"] == "user"]


def find_turn_starts(messages: Sequence[Message]) -> list[int]:
    """As `find_user_indices`, except that an assistant's opening message is also a turn."""
    first = next(index for index, m in enumerate(messages) if m["role"] not in SYSTEM_ROLES)
    return sorted({first, *find_user_indices(messages)})


def drop_oldest_turns(messages: Sequence[Message], turn_count: int) -> list[Message]:
    """Drop whole turns, since many chat templates need roles to alternate. System messages stay."""
    start = find_turn_starts(messages)[turn_count]
    return [m for index, m in enumerate(messages) if index >= start or m["role"] in SYSTEM_ROLES]


def format_transcript(source: str | Sequence[Message]) -> str:
    """Return the messages as `Role: content` paragraphs. A single message is its own text."""
    if isinstance(source, str):
        return source
    if len(source) == 1:
        return source[0]["content"]
    return "\n\n".join(f"{m['role'].capitalize()}: {m['content']}" for m in source)


def get_messages(item: RewardInput) -> Sequence[Message]:
    """Return the conversation before the completion. A plain prompt is one user message."""
    return item.messages or [{"role": "user", "content": item.prompt}]


def get_template_fields(item: RewardInput) -> dict[str, Any]:
    """Return the fields that an `input` template can name."""
    texts = {"prompt": item.prompt, "source": item.source, "completion": item.completion}
    return {**item.columns, **texts}


def replace_messages(item: RewardInput, messages: Sequence[Message]) -> RewardInput:
    prompt = format_transcript(messages) if item.is_conversational else messages[-1]["content"]
    return item._replace(prompt=prompt, messages=messages)


def replace_source(item: RewardInput, source: str) -> RewardInput:
    """Replace the source, also in the prompt and in the last user message."""
    messages = list(get_messages(item))
    index = find_user_indices(messages)[-1]
    content = messages[index]["content"].replace(item.source, source, 1)
    messages[index] = messages[index] | {"content": content}
    return replace_messages(item._replace(source=source), messages)
