"""Case-insensitive matching of column names."""

from collections.abc import Collection, Iterable, Sequence

from align.data.table import Row, RowTable
from align.errors import UserError, format_suggestion


def find_matching_columns(column: str, names: Iterable[str]) -> list[str]:
    """Return the `names` that equal `column`, ignoring case and surrounding whitespace."""
    return [name for name in names if name.strip().casefold() == column.casefold()]


def normalize_column_names[Rows: (list[Row], RowTable)](
    rows: Rows,
    columns: Sequence[str],
    dataset_name: str,
    template_fields: Collection[str] = (),
) -> Rows:
    """Rename the keys that match `columns` to that exact spelling. Every column must exist."""
    renames = {}
    for column in (column for column in columns if column not in rows[0]):
        matches = find_matching_columns(column, rows[0])
        if len(matches) != 1 or matches[0] in columns:
            suggestion = format_suggestion(column, matches or rows[0])
            if column in template_fields:
                suggestion += " For a literal brace in data.template, write it twice: {{ or }}."
            raise UserError(f"{dataset_name} has no column {column}. {suggestion}")
        renames[matches[0]] = column
    if not renames:
        return rows
    if isinstance(rows, RowTable):
        return rows.rename_columns(renames)
    return [{renames.get(key, key): value for key, value in row.items()} for row in rows]
