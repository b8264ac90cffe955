"""Counts of skipped rows, by reason."""

from collections import Counter

# A reason is a plural predicate that starts with its verb, such as "have an empty `text`".
SkippedRows = Counter[str]

IRREGULAR_VERBS = {"are": "is", "do": "does", "have": "has"}


def format_skipped_rows(skipped_rows: SkippedRows) -> str:
    """Return a line such as "Skipped 3 rows: 2 have an empty `text`, and 1 is empty"."""
    clauses = []
    for reason, count in (+skipped_rows).most_common():
        verb, _, complement = reason.partition(" ")
        if count == 1:
            verb = IRREGULAR_VERBS.get(verb, f"{verb}s")
        clauses.append(f"{count} {verb} {complement}")
    if len(clauses) > 1:
        clauses[-1] = f"and {clauses[-1]}"
    total = skipped_rows.total()
    return f"Skipped {total} row{'s' * (total != 1)}{': ' * bool(clauses)}{', '.join(clauses)}"
