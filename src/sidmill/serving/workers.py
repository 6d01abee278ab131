"""Several processes on one socket. gunicorn forks them, replaces one that dies, and passes signals on.

They are forked after the imports, whose memory they then share, but before anything is loaded. Polars and OpenMP hang
in the fork of a process that has used them.
"""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import import_module

from gunicorn.app.base import BaseApplication
from gunicorn.workers.base import Worker

from sidmill.engine.stopping import stop_with_parent
from sidmill.errors import explained
from sidmill.serving.following import Follower

log = logging.getLogger("sidmill")

SECONDS_BEFORE_RETRY = 5  # after a worker could not load


def rehearse(load: Callable[[], Follower]) -> str:
    """Load in a fork, so that any error is raised here and once, and import all that it did. Returns what it loaded."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        served, modules, environment = pool.submit(_rehearsal, load).result()
    os.environ.update(environment)  # it turns libraries' telemetry off before it imports them
    for name in modules:
        with suppress(ImportError):  # a module that a library made up as it ran
            import_module(name)
    return served


def _rehearsal(load: Callable[[], Follower]) -> tuple[str, list[str], dict[str, str]]:
    return load().served.name, list(sys.modules), dict(os.environ)


def run_workers(count: int, listener: socket.socket, answer: Callable[[socket.socket], None], patience: int) -> None:
    """Call `answer` in each of `count` processes. Those that take over `patience` seconds to stop are killed."""

    class Answering(Worker):
        def run(self) -> None:
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)  # for as long as it loads
                stop_with_parent(self.ppid)
                if self.alive:  # it is not, if SIGTERM came just before
                    answer(self.sockets[0].sock)
            except Exception as error:
                failure = explained(error)
                log.error(f"A worker stops, and is replaced: {failure or error}", exc_info=not failure)
                time.sleep(SECONDS_BEFORE_RETRY)
            finally:
                os._exit(0)  # or it would leave the blocks that its parent is in, and delete their folders

    settings = {
        "bind": f"fd://{listener.detach()}",
        "workers": count,
        "worker_class": Answering,
        "timeout": 0,  # a large release takes long to load
        "graceful_timeout": patience,
        "control_socket_disable": True,
        "loglevel": "warning",
        "on_starting": _log_as_sidmill,
    }

    class Application(BaseApplication):
        def load_config(self) -> None:
            for name, value in settings.items():
                self.cfg.set(name, value)

        def load(self) -> None:
            """Each worker makes its own."""

    gc.collect()
    gc.freeze()  # or each worker's collector would write to, and so copy, the pages of every imported object
    Application().run()


def _log_as_sidmill(_arbiter: object) -> None:
    logging.getLogger("gunicorn.error").handlers = log.handlers
