"""What `type: http` and `type: judge` share: the token, retry limits and error messages."""

import os

from align.errors import RewardError
from reward_models.specs import ServiceSpec

MAX_BACKOFF_SECONDS = 120
RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)


def make_headers(spec: ServiceSpec) -> dict[str, str]:
    headers = {"Content-Type": "application/json"}
    if (variable := spec.token_env) is None:
        return headers
    token = os.environ.get(variable, "").strip()
    if not token:
        raise RewardError(f"token_env={variable} is not set in the environment. Export the token.")
    if not (token.isascii() and token.isprintable()):
        raise RewardError(f"{variable} contains invalid header characters. Copy the token again.")
    return headers | {"Authorization": f"Bearer {token}"}


def quote_body(spec: ServiceSpec, body: bytes) -> str:
    """A service may echo a token in any encoding, so nothing is quoted if token_env is set."""
    if spec.token_env or not body:
        return ""
    return f" (response: {body[:200].decode(errors='replace')!r})"


def format_status(spec: ServiceSpec, status: int, body: bytes) -> str:
    advice = "Check url, and the service's log."
    if status in (401, 403):
        advice = "Set token_env to a variable that contains a valid token."
    elif 300 <= status < 400:
        advice = "Redirects are not followed: set url to the final address."
    return f"returned status {status}{quote_body(spec, body)}. {advice}"


def make_retry_error(spec: ServiceSpec, message: str) -> RewardError:
    prefix = f"after {spec.retries} retries, " if spec.retries else ""
    return RewardError(f"{prefix}{spec.url} {message}")
