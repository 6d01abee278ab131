"""What a project's first run does only once, done early, on the core that idles while Prefect's server starts."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from sidmill.project import layout
from sidmill.project.guards import child_command
from sidmill.tracking.database import DATABASE
from sidmill.tracking.store import Store


@contextmanager
def warming_up() -> Iterator[None]:
    """Nothing waits for it: a stage does what is still undone, and reports any failure."""
    if Store(layout.home()).shared or (layout.home() / DATABASE).exists():
        yield
        return
    quiet = subprocess.DEVNULL
    with subprocess.Popen(child_command(__name__), stdin=quiet, stdout=quiet, stderr=quiet) as process:
        try:
            yield
        finally:
            process.terminate()


if __name__ == "__main__":
    # Python compiles a package's bytecode when it is first imported. torch's optimizers import the second.
    for name in ("torch", "torch._dynamo"):
        import_module(name)
    with Store(layout.home()).open():  # creates the database
        pass
