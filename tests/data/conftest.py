import pytest

from align.data import table


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    """Store even a few rows in the Arrow file, in several batches."""
    monkeypatch.setattr(table, "BATCH_ROW_COUNT", 4)
