import json
import shlex
import socketserver
import sys
import threading
from pathlib import Path

import httpx
import pytest

from benchmarks.team import free_port

sys.path.insert(0, str(Path(__file__).parent))

from projects import Project, forked_stage, until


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


ASK_FOR_STAGE = """
import json, os, socket, sys
with socket.create_connection(("127.0.0.1", {port})) as server:
    server.sendall(json.dumps([dict(os.environ), sys.argv[1:], os.getpid()]).encode() + b"\\n")
    sys.exit(int(server.recv(8)))
"""


@pytest.fixture(scope="session")
def quick_stages(forkserver):
    """A stage.sh whose stages are forked with torch and MLflow imported, which is most of what a tiny stage costs."""

    class Stage(socketserver.StreamRequestHandler):
        def handle(self):
            process = forkserver.Process(target=forked_stage, args=json.loads(self.rfile.readline()))
            process.start()
            process.join()
            self.wfile.write(str(process.exitcode).encode())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Stage) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        script = ASK_FOR_STAGE.format(port=server.server_address[1])
        yield f'exec {shlex.quote(sys.executable)} -S -c {shlex.quote(script)} "$@"\n'
        server.shutdown()


@pytest.fixture
def plain_project(trained, prefect, tmp_path):
    """A copy of `trained` to change, at a path with a space in it. Its stages are DVC's own child processes."""
    copy = trained.copy(tmp_path / "my project", PREFECT_API_URL=str(prefect.base_url))
    yield copy
    copy.stop()


@pytest.fixture
def project(plain_project, quick_stages):
    (plain_project / "pipelines/stage.sh").write_text(quick_stages)
    return plain_project


@pytest.fixture
def inside(project, monkeypatch):
    """The project, as this process's own folder."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", project.environment["DVC_SITE_CACHE_DIR"])
    return project
