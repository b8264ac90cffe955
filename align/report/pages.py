"""What the report, the progress page and the playground share."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from align.config.schema import Config
from align.run.directory import RunDirectory
from align.utils.files import to_json
from align.utils.formatting import TEMPLATE_FILTERS, format_path_argument

ENVIRONMENT = Environment(
    loader=PackageLoader("align.report"), autoescape=True, undefined=StrictUndefined
)
ENVIRONMENT.filters |= TEMPLATE_FILTERS
# Arrays become lists and NaN becomes null. The `tojson` filter then escapes HTML's characters.
ENVIRONMENT.policies |= {"json.dumps_function": to_json, "json.dumps_kwargs": {}}


def describe_run(run: RunDirectory, config: Config) -> dict[str, Any]:
    """Return the `run` from which page.js builds a page's commands."""
    return {
        "name": run.name,
        "path": format_path_argument(run.path),
        "export_prefix": format_path_argument(run.name),
        "scope": config.lora.scope,
    }
