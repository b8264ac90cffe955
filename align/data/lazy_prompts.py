"""Training prompts, which are tokenized when they are drawn."""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from align.data.conversations import get_source_text
from align.data.prompts import Prompt, PromptEncoder
from align.data.table import RowTable
from align.utils.progress import track_progress
from align.utils.templates import get_field_names
from reward_models.interface import Message
from reward_models.messages import SYSTEM_ROLES, find_user_indices

SAMPLE_SIZE = 2048
LONGEST_ROW_COUNT = 128

logger = logging.getLogger(__name__)


class LazyPrompts:
    """Construction tokenizes a sample and the rows most likely to be invalid, and raises if one is.

    Those rows do not depend on the run's seed. Any other invalid row is skipped when it is drawn.
    """

    def __init__(self, encoder: PromptEncoder, rows: RowTable) -> None:
        self.encoder = encoder
        self.rows = rows
        sample_size = min(SAMPLE_SIZE, len(rows))
        sample_indices_N = np.random.default_rng(0).choice(len(rows), sample_size, replace=False)
        self._sample_indices: list[int] = np.sort(sample_indices_N).tolist()
        indices = sorted({*self._sample_indices, *_find_edge_case_rows(encoder, rows)})
        checked_rows = (rows[index] for index in track_progress(indices, "Tokenizing prompts"))
        prompts = list(encoder.iterate_prompts(checked_rows))
        self._prompts = dict(zip(indices, prompts, strict=True))
        self._skipped_indices: set[int] = set()
        self.checked_prompts = prompts
        self.sampled_prompts = [self._prompts[index] for index in self._sample_indices]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Prompt:
        return self._prompts.get(index) or self.encoder.encode([self.rows[index]])[0]

    def draw_prompts(
        self, indices: Iterable[int], validate_token_ids: Callable[[NDArray], None]
    ) -> list[tuple[int, Prompt]]:
        """Return the row index and the prompt for each of `indices`.

        An invalid row is replaced with a sampled one that depends only on its index, so that all
        processes, and a resumed run, draw the same prompts.
        """
        return [self._draw_prompt(index, validate_token_ids) for index in indices]

    def _draw_prompt(
        self, index: int, validate_token_ids: Callable[[NDArray], None]
    ) -> tuple[int, Prompt]:
        try:
            prompt = self[index]
            validate_token_ids(prompt.token_ids_T)
        except Exception as error:  # a chat template is a program, and may raise any type
            if index not in self._skipped_indices:
                self._skipped_indices.add(index)
                source = get_source_text(self.rows[index][self.encoder.config.source_column])
                logger.warning(
                    f"Skipped the training row whose source begins {source[:40]!r} "
                    f"({len(self._skipped_indices)} so far): {error}"
                )
            index = self._sample_indices[index % len(self._sample_indices)]
            prompt = self._prompts[index]
        return index, prompt


def _find_edge_case_rows(encoder: PromptEncoder, rows: RowTable) -> list[int]:
    """Scan all rows, without tokenizing, for those that a sample may miss.

    They are the rows with the most text that cannot be truncated, and the first row with each
    feature: chat markup, a final character (which may merge with the invocation tokens), or a pair
    of consecutive messages (which the chat template may reject).
    """
    source_column = encoder.config.source_column
    last_column = get_field_names(encoder.config.prompt_template)[-1]
    columns = list(dict.fromkeys([source_column, *encoder.columns]))
    first_indices: dict[Hashable, int] = {}
    fixed_sizes = []
    for index, row in enumerate(track_progress(rows.select_columns(columns), "Checking prompts")):
        fixed_size = 0
        for column, value in row.items():
            if column != source_column:
                text = "" if value is None else str(value)
                fixed_size += _measure_text_size(text)
            elif isinstance(value, list):
                text = get_source_text(value)
                fixed_size += sum(map(_measure_text_size, _iterate_fixed_texts(value)))
                for pair in pairwise([None, *((m["role"], *m) for m in value)]):
                    first_indices.setdefault(pair, index)
            else:
                text = value
            if column == last_column:
                first_indices.setdefault(text[-1:], index)
            if encoder.chat_markup and encoder.chat_markup.is_rendered_prompt(text):
                first_indices.setdefault(("markup", column), index)
        fixed_sizes.append(fixed_size)
    longest_indices = np.argsort(fixed_sizes, kind="stable")[-LONGEST_ROW_COUNT:].tolist()
    return [*first_indices.values(), *(index for index in longest_indices if fixed_sizes[index])]


def _measure_text_size(text: str) -> int:
    """Across scripts, UTF-8 bytes predict the token count better than characters do."""
    return len(text.encode(errors="replace"))


def _iterate_fixed_texts(messages: list[Message]) -> Iterator[str]:
    """Yield the messages that truncation keeps whole: system messages, and the last tool calls."""
    last_user_index = find_user_indices(messages)[-1]
    for index, message in enumerate(messages):
        if index > last_user_index or message["role"] in SYSTEM_ROLES:
            yield str(message)
