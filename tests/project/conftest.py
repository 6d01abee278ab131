import sys
from pathlib import Path

import httpx
import pytest

sys.path.insert(0, str(Path(__file__).parent))

from projects import Project, free_port, until


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A project after its first `make train`, committed. Tests only read it."""
    project = Project.checkout(tmp_path_factory.mktemp("trained") / "project")
    project.output = project.run("make", "train")
    project.status = project.run("git", "status", "--porcelain")
    project.left_running = project.processes()
    project.commit()
    yield project
    project.stop()


@pytest.fixture(scope="session")
def prefect(trained, tmp_path_factory):
    """A client of one real Prefect server, which spares each flow the start of its own."""
    port = free_port()
    host = Project(tmp_path_factory.mktemp("prefect"), PREFECT_HOME=str(trained / ".prefect"))
    options = ["--host", "127.0.0.1", "--port", port, "--analytics-off", "--no-ui"]
    server = host.start(sys.executable, "-m", "prefect", "server", "start", *options)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}/api", timeout=60, trust_env=False) as client:

        def healthy():
            try:
                return client.get("health").is_success
            except httpx.TransportError:
                return False

        until(healthy, server)
        yield client
    host.stop()


@pytest.fixture
def project(trained, prefect, tmp_path):
    """A copy of `trained` to change, at a path with a space in it."""
    copy = trained.copy(tmp_path / "my project", PREFECT_API_URL=str(prefect.base_url))
    yield copy
    copy.stop()


@pytest.fixture
def inside(project, monkeypatch):
    """The project, as this process's own folder."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", project.environment["DVC_SITE_CACHE_DIR"])
    return project
