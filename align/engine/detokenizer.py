"""The detokenizer, which rollouts and served requests share.

tokenizers' DecodeStream does not fit: it has no flush for a completion that ends inside a
character, and it raises on an invalid byte-fallback sequence, which a model can sample.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

REPLACEMENT_CHARACTER = "\ufffd"
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
BYTE_LEVEL_VALUES = {character: value for value, character in bytes_to_unicode().items()}


class Detokenizer:
    """Appending a token only extends the text, except for trailing replacement characters."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, visible_tokens: Collection[str] = ()
    ) -> None:
        """Special tokens have no text, except for `visible_tokens`."""
        self.backend = tokenizer.backend_tokenizer
        self.skipped_tokens: dict[int, str] = {
            token_id: token.content
            for token_id, token in self.backend.get_added_tokens_decoder().items()
            if token.special and token.content not in visible_tokens
        }
        self.has_byte_fallback = "ByteFallback" in repr(self.backend.decoder)
        # Decoders treat only a text's first token differently, so any word can replace the prompt.
        token_ids = range(self.backend.get_vocab_size())
        self.context_ids = next(([i] for i in token_ids if self.backend.decode([i]).isalnum()), [])
        self.context_length = len(self.backend.decode(self.context_ids))

    def decode_tokens(self, token_ids: Sequence[int], is_start_of_text: bool = False) -> str:
        """Return the text that `token_ids` add to a prompt's, including a leading space."""
        ids = [] if is_start_of_text else self.context_ids.copy()
        ids += [token_id for token_id in token_ids if token_id not in self.skipped_tokens]
        text: str = self.backend.decode(ids, skip_special_tokens=False)
        if self.has_byte_fallback and REPLACEMENT_CHARACTER in text:
            tokens = [token for token in map(self.backend.id_to_token, ids) if token is not None]
            text = self.backend.decoder.decode(list(_replace_invalid_bytes(tokens)))
        return text if is_start_of_text else text[self.context_length :]

    def decode_token_bytes(self, token_id: int, is_start_of_text: bool = False) -> bytes:
        """Return the bytes that a token adds to the text, which may be part of a character."""
        text = self.decode_tokens([token_id], is_start_of_text)
        if REPLACEMENT_CHARACTER in text:
            token = self.backend.id_to_token(token_id)
            if self.has_byte_fallback and BYTE_TOKEN.fullmatch(token):
                return bytes.fromhex(token[3:5])
            if BYTE_LEVEL_VALUES.keys() >= set(token):
                return bytes(BYTE_LEVEL_VALUES[character] for character in token)
        return text.encode()


def _replace_invalid_bytes(tokens: Sequence[str]) -> Iterator[str]:
    """Otherwise the ByteFallback decoder replaces the valid characters beside an invalid byte."""
    for is_byte, group in groupby(tokens, key=lambda token: bool(BYTE_TOKEN.fullmatch(token))):
        if is_byte:
            text = bytes(int(token[3:5], 16) for token in group).decode(errors="surrogateescape")
            valid_bytes = ESCAPED_BYTE.sub(REPLACEMENT_CHARACTER, text).encode()
            yield from (f"<0x{value:02X}>" for value in valid_bytes)
        else:
            yield from group
