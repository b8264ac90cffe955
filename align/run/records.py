"""The base class of the typed records that a run stores as JSON."""

import math
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

FORMAT_VERSION = 2

# An undefined value is NaN in memory and null in a file, since JSON has no NaN or inf.
NullableFloat = Annotated[
    float, BeforeValidator(lambda value: math.nan if value is None else value)
]
OMITTED_IF_NONE = Field(exclude_if=lambda value: value is None)
OMITTED_IF_EMPTY = Field(exclude_if=lambda value: not value)


class StoredRecord(BaseModel):
    """The fields, in order, are a file format: the key is a field's alias, or else its name.

    To rename a field, keep its key as the alias. List fields also accept arrays.
    """

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    def to_dict(self) -> dict[str, Any]:
        """Return the record under its stored keys, for `to_json`."""
        return self.model_dump()
