"""The socket and the processes around the routes."""

import gc
import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from sidmill.errors import InputError
from sidmill.serving.app import create_app
from sidmill.serving.following import Follower
from sidmill.serving.metrics import sum_over_processes
from sidmill.serving.workers import rehearse, run_workers

log = logging.getLogger("sidmill")

SECONDS_UNREADY = 3  # after SIGTERM, in which it still takes requests, while a load balancer learns to send none
SECONDS_TO_FINISH = 10  # for requests under way after that
SECONDS_CONNECTED = 2  # a connection stays with one worker, so a client that keeps it could leave the others idle


def serve(follow: Callable[..., Follower], host: str, port: int, no_token: bool = False, workers: int = 1) -> None:
    """Answer until interrupted. Port 0 is any free one. Off loopback it needs a token, unless `no_token`.

    `follow` is `Follower` with the paths that it is to follow.
    """
    token = os.environ.get("SIDMILL_TOKEN")
    if token is not None and not token.strip():
        raise InputError("SIDMILL_TOKEN is empty. Give it a token, or unset it to serve without one.")
    listener = listen(host, port, off_loopback=bool(token) or no_token)
    address, port = listener.getsockname()[:2]
    name = f"[{address}]" if ":" in address else address
    local = {"localhost", "127.0.0.1", "[::1]", name, host.lower()}
    hosts = local if ipaddress.ip_address(address).is_loopback else None

    def answer(follower: Follower, listener: socket.socket) -> None:
        stopping = threading.Event()
        gc.freeze()  # so that the collection after each swap holds up no request for long
        with follower.following():
            create_server(create_app(follower, hosts, token, stopping), stopping, workers).run([listener])

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # uvicorn raises it again, and `scratch` must go
    with listener, TemporaryDirectory(prefix="sidmill-") as scratch, suppress(KeyboardInterrupt):
        if workers == 1:
            follower = follow(scratch=Path(scratch))
            log.info(f"Serving {follower.served.name} at http://{name}:{port}")
            answer(follower, listener)
        else:
            load = partial(_load_in_worker, follow, Path(scratch))
            log.info(f"Serving {rehearse(load)} at http://{name}:{port}, in {workers} workers")
            sum_over_processes(Path(scratch, "metrics"))
            run_workers(workers, listener, lambda own: answer(load(), own), SECONDS_UNREADY + SECONDS_TO_FINISH + 1)


def _load_in_worker(follow: Callable[..., Follower], scratch: Path) -> Follower:
    return follow(scratch=scratch / str(os.getpid()), shared=scratch / "arrays")


def listen(host: str, port: int, off_loopback: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # The host is resolved once, so that the address that is checked is the one that is bound.
        address = socket.getaddrinfo(host or "0.0.0.0", port, family, socket.SOCK_STREAM)[0][4]
        if not off_loopback and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(
                f'--host "{host}" lets other machines read the release, but there is no token. Set SIDMILL_TOKEN, or '
                "give --no-token if something else guards the server."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, TypeError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms for an acknowledgement
    return listener


def create_server(app: ASGIApp, stopping: threading.Event | None = None, workers: int = 1) -> uvicorn.Server:
    """It sets `stopping` as soon as it is told to stop."""

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            if stopping:
                stopping.set()
            if sig == signal.SIGTERM:  # and not Ctrl-C
                config.timeout_lame_duck = SECONDS_UNREADY
            super().handle_exit(sig, frame)

    config = uvicorn.Config(
        app,
        interface="asgi3",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        limit_connection_max_age=SECONDS_CONNECTED if workers > 1 else None,
        timeout_graceful_shutdown=SECONDS_TO_FINISH,
    )
    return Server(config)
