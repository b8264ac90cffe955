"""The hashes by which sources are split, and compared with those that were trained on."""

import hashlib
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from align.data.conversations import Source
from align.data.table import RowTable
from reward_models.messages import find_user_indices, format_transcript

HASH_BYTES = 8
HASH_DTYPE = np.dtype(">u8")
DIGEST_DTYPE = np.dtype("S32")
ASCII_BYTES = bytes(range(128))
ASCII_WHITESPACE = bytes(code for code in ASCII_BYTES if chr(code).isspace())
ASCII_FOLDING = bytes.maketrans(ASCII_WHITESPACE, b" " * len(ASCII_WHITESPACE)).lower()


class SourceHashes(NamedTuple):
    """Of N rows, whose conversations have E earlier turns in total."""

    digests_N: NDArray  # the order of selection. Stored splits depend on its lack of NFC
    hashes_N: NDArray  # `hash_source`, as integers
    earlier_hashes_E: NDArray
    earlier_row_indices_E: NDArray

    @classmethod
    def from_table(cls, rows: RowTable, column: str) -> Self:
        digests = bytearray()
        hashes = bytearray()
        earlier_hashes = bytearray()
        earlier_counts = []
        for source in rows.track_column(column, "Hashing sources"):
            digest, source_hash = _compute_digest_and_hash(source)
            digests += digest
            hashes += source_hash
            earlier_prompts = _get_earlier_prompts(source)
            earlier_counts.append(len(earlier_prompts))
            for prompt in earlier_prompts:
                earlier_hashes += _compute_digest_and_hash(prompt)[1]
        return cls(
            digests_N=np.frombuffer(digests, DIGEST_DTYPE),
            hashes_N=np.frombuffer(hashes, HASH_DTYPE).astype(np.uint64),
            earlier_hashes_E=np.frombuffer(earlier_hashes, HASH_DTYPE).astype(np.uint64),
            earlier_row_indices_E=np.repeat(np.arange(len(rows)), np.array(earlier_counts, int)),
        )

    def collect_hashes(self, row_indices: NDArray) -> NDArray:
        """Return the hashes of the prompts that those rows contain, earlier turns included."""
        is_selected_E = np.isin(self.earlier_row_indices_E, row_indices)
        return np.concatenate([self.hashes_N[row_indices], self.earlier_hashes_E[is_selected_E]])

    def find_containing_rows(self, hashes: NDArray) -> NDArray:
        """Return the mask of the rows whose prompt, or an earlier turn's, has one of `hashes`."""
        contains_N = np.isin(self.hashes_N, hashes)
        contains_N[self.earlier_row_indices_E[np.isin(self.earlier_hashes_E, hashes)]] = True
        return contains_N


def hash_source(source: Source) -> str:
    """Return a short hash that ignores case, whitespace and Unicode normalization form."""
    return _compute_digest_and_hash(source)[1].hex()


def parse_hashes(texts: Iterable[str]) -> NDArray:
    """Return results of `hash_source` as integers."""
    return np.array([int(text, 16) for text in texts], np.uint64)


def format_hashes(hashes: NDArray, other_hashes: Iterable[str] = ()) -> str:
    """Return the union with results of `hash_source`, in that form: sorted, and one per line."""
    texts = np.sort(hashes).astype(HASH_DTYPE).tobytes().hex(" ", HASH_BYTES).split()
    return "\n".join([*dict.fromkeys(sorted([*texts, *other_hashes])), ""])


def _compute_digest_and_hash(source: Source) -> tuple[bytes, bytes]:
    text = format_transcript(source)
    digest = _compute_text_digest(text)
    normalized = unicodedata.normalize("NFC", text)
    return digest, (digest if normalized == text else _compute_text_digest(normalized))[:HASH_BYTES]


def _compute_text_digest(text: str) -> bytes:
    content = text.encode()
    non_ascii = "" if text.isascii() else content.translate(None, ASCII_BYTES).decode()
    if non_ascii and non_ascii.casefold().split() != [non_ascii]:
        return hashlib.sha256(" ".join(text.casefold().split()).encode()).digest()
    # Only ASCII characters change, so this gives the same bytes without a string for each word.
    content = content.translate(ASCII_FOLDING).strip()
    while len(collapsed := content.replace(b"  ", b" ")) < len(content):
        content = collapsed
    return hashlib.sha256(content).digest()


def _get_earlier_prompts(source: Source) -> list[Source]:
    """A conversation contains the prompt of each of its earlier turns, with an answer to it."""
    if isinstance(source, str):
        return []
    return [source[: index + 1] for index in find_user_indices(source) if index + 1 < len(source)]
