"""A team's servers on loopback: PostgreSQL, S3 (by rclone), MLflow with a password, and Prefect. Tests use them too."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

HOST = "127.0.0.1"
PASSWORD = "only-on-loopback"
PATIENCE = 600
AUTH = """[mlflow]
default_permission = READ
database_uri = {database}
admin_username = admin
authorization_function = mlflow.server.auth:authenticate_request_basic_auth
auth_cache_ttl_seconds = 600
"""


def program(name: str) -> str | None:
    """Debian keeps PostgreSQL's programs off the PATH."""
    return next(map(str, sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))), None) or shutil.which(name)


def missing() -> str | None:
    """What must be installed first, if anything."""
    if not program("initdb"):
        return "PostgreSQL"
    serves = program("rclone") and "s3" in subprocess.getoutput("rclone serve --help")
    return None if serves else "rclone 1.65 or later"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


class Servers:
    """Each keeps its data and its port when it is stopped and started again."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="sidmill-team-"))
        self.ports = {name: free_port() for name in ("postgres", "s3", "mlflow", "prefect")}
        self.running: dict[str, psutil.Popen] = {}
        self.user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL will not run as root
        self.database = f"postgresql+psycopg2://sidmill@{HOST}:{self.ports['postgres']}/postgres"
        self.environment = {
            "AWS_ACCESS_KEY_ID": "sidmill",
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": self.address("s3"),
            "DO_NOT_TRACK": "1",
            "DVC_NO_ANALYTICS": "1",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_TRACKING_URI": self.address("mlflow"),
            "MLFLOW_TRACKING_USERNAME": "admin",
            "MLFLOW_TRACKING_PASSWORD": PASSWORD,
            "PREFECT_API_URL": f"{self.address('prefect')}/api",
            "PREFECT_HOME": str(self.folder / "prefect"),
            "no_proxy": HOST,
        }

    def __enter__(self) -> "Servers":
        self.folder.chmod(0o755)
        for name in ("postgres", "s3/team"):
            (self.folder / name).mkdir(parents=True)
        if self.user:
            shutil.chown(self.folder / "postgres", self.user)
        (self.folder / "auth.ini").write_text(AUTH.format(database=self.database))
        create = [program("initdb"), "--no-sync", "--auth=trust", "--username=sidmill", "postgres"]
        subprocess.run(create, cwd=self.folder, user=self.user, check=True, capture_output=True)
        return self

    def __exit__(self, *_: object) -> None:
        for name in reversed(list(self.running)):
            self.stop(name)
        shutil.rmtree(self.folder, ignore_errors=True)

    def address(self, name: str) -> str:
        return f"http://{HOST}:{self.ports[name]}"

    def start(self, name: str) -> None:
        port = str(self.ports[name])
        command = {
            "postgres": [program("postgres"), "-D", "postgres", "-h", HOST, "-p", port, "-k", "", "-F"],
            "s3": ["rclone", "serve", "s3", "s3", "--addr", f"{HOST}:{port}", "--auth-key", f"sidmill,{PASSWORD}"],
            "mlflow": [
                *(sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", port, "--workers", "1"),
                *("--app-name", "basic-auth", "--backend-store-uri", self.database),
                *("--artifacts-destination", "s3://team/mlflow"),
            ],
            "prefect": [
                *(sys.executable, "-m", "prefect", "server", "start", "--host", HOST, "--port", port),
                *("--analytics-off", "--no-ui"),
            ],
        }[name]
        own = {
            "MLFLOW_AUTH_CONFIG_PATH": str(self.folder / "auth.ini"),
            "MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD,
            "MLFLOW_FLASK_SERVER_SECRET_KEY": PASSWORD,
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        log = self.folder / f"{name}.log"
        with log.open("a") as output:
            self.running[name] = server = psutil.Popen(
                command,
                cwd=self.folder,
                env=os.environ | self.environment | own,
                stdout=output,
                stderr=output,
                user=self.user if name == "postgres" else None,
            )
        deadline = time.monotonic() + PATIENCE
        while not self._answers(name):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{name} did not start:\n{log.read_text()}")
            time.sleep(0.2)

    def stop(self, name: str) -> None:
        """As a crash would."""
        server = self.running.pop(name)
        processes = [server, *server.children(recursive=True)]
        for process in processes[:1] if name == "postgres" else processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGQUIT if name == "postgres" else signal.SIGKILL)  # it frees shared memory
        server.wait(PATIENCE)

    def _answers(self, name: str) -> bool:
        if name == "postgres":
            return not subprocess.run([program("pg_isready"), "-q", "-h", HOST, "-p", str(self.ports[name])]).returncode
        try:
            httpx.get(f"{self.address(name)}/health", trust_env=False)
        except httpx.TransportError:
            return False
        return True
