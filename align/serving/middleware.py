"""Access control, and the size and time limits on a request body."""

import asyncio
import ipaddress
import secrets
from urllib.parse import urlsplit

from fastapi import Request
from starlette.requests import ClientDisconnect

from align.serving.protocol import ApiError

BODY_TIMEOUT_SECONDS = 30


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def authorize_request(request: Request, api_key: str | None) -> None:
    headers = request.headers
    if api_key:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        is_valid = secrets.compare_digest(token.encode("latin-1"), api_key.encode())
        if scheme.lower() != "bearer" or not is_valid:
            message = "Send the server's API key, as Authorization: Bearer KEY."
            raise ApiError(401, message, code="invalid_api_key")
        return
    # A web page can reach loopback too, by a cross-origin request or by DNS rebinding.
    host = f"//{headers.get('host', 'localhost')}"
    try:
        is_local = all(
            is_loopback(urlsplit(url).hostname) for url in (host, headers.get("origin", host))
        )
    except ValueError:
        is_local = False
    if not is_local:
        raise ApiError(403, "Without an API key, only localhost is served. Set ALIGN_API_KEY.")


async def read_body(request: Request, max_bytes: int) -> bytes:
    size_error = ApiError(413, f"The body exceeds {max_bytes} bytes.", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise size_error
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise size_error
    except (TimeoutError, ClientDisconnect) as error:
        raise ApiError(
            408, f"The body did not arrive within {BODY_TIMEOUT_SECONDS} seconds."
        ) from error
    return bytes(body)
