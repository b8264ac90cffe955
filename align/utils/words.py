"""Splits text into words, in any script."""

import regex

_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar")
_UNSPACED_CLASS = "".join(rf"\p{{{script}}}" for script in _UNSPACED_SCRIPTS)
UNSPACED_LETTER = regex.compile(rf"(?=[\p{{L}}\p{{N}}])[{_UNSPACED_CLASS}]\p{{M}}*")
_WORD = regex.compile(
    rf"{UNSPACED_LETTER.pattern}|(?:(?![{_UNSPACED_CLASS}])[\p{{L}}\p{{N}}]\p{{M}}*)+"
)


def split_words(text: str) -> list[str]:
    """Return the lowercase words. In a script without spaces, each character is a word."""
    return _WORD.findall(text.lower())
