import shutil
import sys
from pathlib import Path

import httpx
import pytest

from benchmarks.team import free_port

sys.path.insert(0, str(Path(__file__).parent))

from projects import Project, until


@pytest.fixture(scope="session")
def trained(forking_venv, tmp_path_factory):
    """A project after its first `make train`, committed. Tests only read it."""
    project = Project.init(tmp_path_factory.mktemp("trained") / "project", forking_venv)
    project.output = project.run("make", "train")
    project.status = project.run("git", "status", "--porcelain")
    project.left_running = project.processes()
    project.commit()
    project.prefect_home = shutil.copytree(project / ".prefect", project.folder.with_name("prefect"))
    yield project
    project.stop()


@pytest.fixture(scope="session")
def prefect(trained, tmp_path_factory):
    """A client of one real Prefect server, which spares each flow the start of its own."""
    port = free_port()
    host = Project(tmp_path_factory.mktemp("prefect"), trained.venv, PREFECT_HOME=str(trained / ".prefect"))
    options = ["--host", "127.0.0.1", "--port", port, "--analytics-off", "--no-ui", "--no-scheduler", "--no-late-runs"]
    server = host.start("prefect", "server", "start", *options)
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
def serverless(project, trained):
    """The project, whose flows start a Prefect server of their own. Its database has had its migrations."""
    del project.environment["PREFECT_API_URL"]
    shutil.copytree(trained.prefect_home, project / ".prefect")
    return project


@pytest.fixture
def inside(project, monkeypatch):
    """The project, as this process's own folder."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", project.environment["DVC_SITE_CACHE_DIR"])
    return project
