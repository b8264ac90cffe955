"""The experiments of reproduce.py. Each yields the rows of a table, as cells by column name."""

from collections.abc import Iterator

Table = Iterator[dict[str, str]]
