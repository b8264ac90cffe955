"""`align serve RUN [--host H] [--port P]`."""

import argparse
import os
import socket
from typing import Any

from pydantic import ValidationError

from align.cli.options import (
    add_command,
    add_device_argument,
    add_run_argument,
    disable_library_logging,
)
from align.errors import UserError
from align.serving.config import ServerConfig
lazy from align.run.trained_front import TrainedFront
lazy from align.serving.middleware import is_loopback
lazy from align.serving.server import run_server


def register_command(commands: Any) -> None:
    parser = add_command(commands, "serve", "serve any point of a front, with OpenAI's API")
    add_run_argument(parser)
    parser.add_argument("--host", default="127.0.0.1", help="a non-loopback host needs an API key")
    parser.add_argument("--port", type=int, default=8000, help="default 8000; 0 picks a free port")
    parser.add_argument("--api-key", metavar="KEY", help="or ALIGN_API_KEY, not shown by ps")
    add_device_argument(parser)
    limits = parser.add_argument_group("limits")
    for name, field in ServerConfig.model_fields.items():
        help_text = f"{field.description}; default {field.default}"
        limits.add_argument(
            _format_flag(name), metavar="N", type=int, default=field.default, help=help_text
        )
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> None:
    try:
        server_config = ServerConfig(
            **{name: getattr(arguments, name) for name in ServerConfig.model_fields}
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{_format_flag(str(first['loc'][0]))}: {first['msg']}.") from error

    api_key = arguments.api_key or os.environ.get("ALIGN_API_KEY")
    if not api_key and not is_loopback(arguments.host):
        raise UserError(
            f"--host {arguments.host} accepts remote connections. Set an API key with "
            "ALIGN_API_KEY or --api-key, or omit --host."
        )
    with _bind_socket(arguments.host, arguments.port) as listener:
        disable_library_logging()
        trained_front = TrainedFront(arguments.run_directory)
        run_server(trained_front, listener, server_config, api_key, arguments.device)


def _format_flag(field_name: str) -> str:
    return f"--{field_name.replace('_', '-')}"


def _bind_socket(host: str, port: int) -> socket.socket:
    """Bind before the model loads, so that a port in use is reported immediately."""
    address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(address_family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        raise UserError(
            f"cannot listen on {host} port {port}: {error}. Choose another --host or --port."
        ) from error
    return listener
