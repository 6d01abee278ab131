"""The socket and the process around the routes."""

import ipaddress
import logging
import os
import signal
import socket
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import uvicorn
from starlette.types import ASGIApp

from sidmill.errors import InputError
from sidmill.serving.app import create_app
from sidmill.serving.following import Follower

log = logging.getLogger("sidmill")

SECONDS_TO_FINISH = 10  # for requests under way when the server is told to stop


def serve(path: Path, host: str, port: int, recommender: Path | None = None) -> None:
    """Answer until interrupted. Port 0 is any free one."""
    token = os.environ.get("SIDMILL_TOKEN")
    if token is not None and not token.strip():
        raise InputError("SIDMILL_TOKEN is empty. Give it a token, or unset it to serve without one.")
    with listen(host, port) as listener, TemporaryDirectory(prefix="sidmill-") as scratch:
        follower = Follower(path, recommender, Path(scratch))
        address, port = listener.getsockname()[:2]
        name = f"[{address}]" if ":" in address else address
        local = {"localhost", "127.0.0.1", "[::1]", name, host.lower()}
        app = create_app(follower, local if ipaddress.ip_address(address).is_loopback else None, token)
        log.info(f"Serving {follower.served.name} at http://{name}:{port}")
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # uvicorn raises it again, and `scratch` must go
        with follower.following(), suppress(KeyboardInterrupt):
            server_of(app).run([listener])


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms for an acknowledgement
    return listener


def server_of(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        ws="none",
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=SECONDS_TO_FINISH,
    )
    return uvicorn.Server(config)
