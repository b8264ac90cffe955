"""Errors that the user can fix: the command line prints the message and exits with status 2."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_CHOICES = 30


class UserError(Exception):
    """Invalid input or configuration. The message names the parameter, its value and the fix."""


class RewardError(UserError):
    """An objective is misconfigured or failed. `RewardManager` prefixes its config key."""


class CommunicationError(UserError):
    """A collective operation failed or timed out."""


def find_closest_match(value: str, choices: Iterable[str]) -> str | None:
    """Return the choice of which `value` is most likely a misspelling, ignoring case."""
    folded_choices = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(value.casefold(), folded_choices, n=1)
    return folded_choices[matches[0]] if matches else None


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest choice, or else lists the choices."""
    # In a file without a header, the column names are whole source texts.
    names = list(dict.fromkeys(c if len(c) <= 80 else f"{c[:77]}..." for c in choices))
    if closest := find_closest_match(value, names):
        return f"Did you mean {closest}?"
    return f"Choose from: {', '.join(names[:MAX_CHOICES])}{', ..' * (len(names) > MAX_CHOICES)}."
