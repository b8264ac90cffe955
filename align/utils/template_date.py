"""Fixes the date in chat templates, so that what they render does not change from day to day."""

import json
import re
from datetime import date

DEFAULT_DATE = date(2024, 7, 26)  # the fallback of Llama 3's template
DATE_FORMAT = "%d %b %Y"  # of date_string, as in Llama 3's templates
DEFAULT_DATE_STRING = DEFAULT_DATE.strftime(DATE_FORMAT)
CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")


def freeze_template_date(template: str, fixed_date: date = DEFAULT_DATE) -> str:
    """Replace each `strftime_now("...")`. apply_chat_template accepts no function for it."""
    return CLOCK_CALL.sub(
        lambda call: json.dumps(fixed_date.strftime(call["format"]), ensure_ascii=False), template
    )
