"""A `python` that starts in a moment, since importing torch, MLflow and Prefect is most of what a tiny job costs.

It is a small client, which has the job forked from a process that has imported those libraries, and nothing of sidmill.
The fork takes the client's folder, environment, output and parent. The client passes signals on, and ends as the fork
does. Any Python that the job starts in turn is forked too. It needs Linux's /proc.
"""

import atexit
import gc
import json
import os
import runpy
import shlex
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path

import psutil

CLIENT = """
import json, os, signal, socket, sys
server = socket.socket(socket.AF_UNIX)
server.connect(sys.argv[1])
server.sendall(json.dumps([os.getpid(), dict(os.environ), sys.argv[2:]]).encode() + b"\\n")
replies = server.makefile()
fork = int(replies.readline())
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: os.kill(fork, number))
status = int(replies.readline())
if status < 0:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
sys.exit(status)
"""

forks = {}  # by the ID of the client's process, the ID of its fork


@contextmanager
def environment(forkserver, folder):
    """Make `folder` stand in for a virtual environment. Its bin/python takes `-m MODULE` and `-c CODE`."""
    python, address, lock = folder / "bin/python", str(folder / "socket"), threading.Lock()
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", "-c", CLIENT, address])} "$@"\n')
    python.chmod(0o755)
    libraries = subprocess.check_output([sys.executable, "-I", "-c", "import sys; print(*sys.path, sep=':', end='')"])

    class Job(socketserver.StreamRequestHandler):
        def handle(self):
            client, variables, arguments = json.loads(self.rfile.readline())
            fork = forkserver.Process(target=_run, args=(python, libraries.decode(), client, variables, arguments))
            with lock:  # starting a process collects the exit codes of the others
                fork.start()
            forks[client] = fork.pid
            try:
                self.wfile.write(b"%d\n" % fork.pid)
                client_died = self.connection in wait([fork.sentinel, self.connection])
            except OSError:
                client_died = True
            with lock:
                if client_died:
                    fork.kill()
                fork.join()
            if not client_died:
                self.wfile.write(b"%d\n" % fork.exitcode)

    with socketserver.ThreadingUnixStreamServer(address, Job) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder
        server.shutdown()


def _run(python, libraries, client, variables, arguments):
    __import__("tests.preloaded")  # it is there already, unless it has an error, which the fork server hides
    gc.freeze()  # or the collector would walk, and so copy, all that is preloaded
    os.chdir(f"/proc/{client}/cwd")
    os.environ.clear()
    os.environ.update(variables)
    for stream in (1, 2):
        os.dup2(os.open(f"/proc/{client}/fd/{stream}", os.O_WRONLY | os.O_APPEND), stream)
    os.getppid = psutil.Process(client).ppid
    option, program, *rest = arguments
    sys.executable, sys.argv = str(python), [option, *rest]
    sys.path[:] = [str(Path.cwd()), *filter(None, f"{variables.get('PYTHONPATH', '')}:{libraries}".split(":"))]
    if program == "pipelines":
        __import__(program)  # it sets variables for Prefect
    if program == "pipelines" or "prefect" in program:
        _configure_prefect()
    try:
        if option == "-m":
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            assert option == "-c", arguments
            exec(program, {"__name__": "__main__"})
    finally:  # as Python ends, but multiprocessing's processes do not
        threading._shutdown()
        atexit._run_exitfuncs()


def _configure_prefect():
    """Prefect read its settings when it was imported."""
    from prefect.context import refresh_global_settings_context
    from prefect.logging.configuration import setup_logging

    refresh_global_settings_context()
    setup_logging(incremental=False)
