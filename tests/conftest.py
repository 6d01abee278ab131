import multiprocessing.forkserver
import os
import string
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest

from tests import forking

pytest_plugins = ["tests.releases"]

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    DVC_NO_ANALYTICS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR="0",
    MLFLOW_DISABLE_TELEMETRY="true",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    RAY_USAGE_STATS_ENABLED="0",
    SIDMILL_METRICS="127.0.0.1:0",
)
# Tests never write to a server that the developer has configured.
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.pop("PREFECT_API_URL", None)
os.environ["PREFECT_PROFILES_PATH"] = str(Path(tempfile.mkdtemp()) / "profiles.toml")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # each worker has one core

SLOWEST = ("project", "engine", "commands", "recipes", "recommender", "tokenizer", "evaluate")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A folder's tests share fixtures, so they stay in one worker.

    A worker that is free takes the next group, so with the slow groups first, both workers end together.
    """
    items.sort(key=lambda item: (*SLOWEST, item.path.parent.name).index(item.path.parent.name))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))


@pytest.fixture(scope="session")
def data():
    """The folder of public evaluation data."""
    if "SIDMILL_DATA" not in os.environ:
        pytest.skip("needs the public evaluation data: set SIDMILL_DATA")
    return Path(os.environ["SIDMILL_DATA"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Text vectors are cached here, not in the developer's own cache."""
    os.environ["SIDMILL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def _unpacked(archive, tmp_path, monkeypatch):
    folder = tmp_path / "released"
    with tarfile.open(Path(__file__).parent / "released" / archive) as file:
        file.extractall(folder, filter="data")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The working folder, holding all that commit 51cd8ec stored. See released/make_archive.py."""
    return _unpacked("format-1.tar.gz", tmp_path, monkeypatch)


@pytest.fixture
def released_2(tmp_path, monkeypatch):
    """The working folder, holding all that commit 206f824 stored. See released/make_206f824.py."""
    return _unpacked("206f824.tar.xz", tmp_path, monkeypatch)


@pytest.fixture(scope="session")
def forkserver(own_cache):
    """A multiprocessing context whose processes start with the slow libraries imported, and with nothing of sidmill."""
    multiprocessing.set_forkserver_preload(["tests.preloaded"])
    with chdir(Path(__file__).parents[1]):
        multiprocessing.forkserver.ensure_running()  # now, so that it inherits no single test's environment
    return multiprocessing.get_context("forkserver")


@pytest.fixture(scope="session")
def forking_venv(forkserver, tmp_path_factory):
    """A folder whose bin/python starts with the slow libraries imported. See forking.py."""
    with forking.environment(forkserver, tmp_path_factory.mktemp("venv")) as folder:
        yield folder


@pytest.fixture(scope="session")
def run_python(forkserver, tmp_path_factory):
    """Runs a script in a new process, as `python -c` would but seconds sooner. Gives its exit code and its output."""

    def run(script, cwd="."):
        printed = tmp_path_factory.mktemp("python") / "stdout"
        start = f"import os, sys; os.chdir({str(cwd)!r}); sys.stdout = open({str(printed)!r}, 'w')\n"
        process = forkserver.Process(target=exec, args=(start + script, {"__name__": "__main__"}))
        process.start()
        process.join()
        return process.exitcode, printed.read_text()

    return run


@pytest.fixture(scope="session")
def empty_mlflow_project(tmp_path_factory):
    """A folder with a real, empty SQLite store. Copying it is much faster than running MLflow's migrations."""
    from sidmill.tracking.store import Store

    project = tmp_path_factory.mktemp("empty")
    Store(project).experiment_id()
    return project


@pytest.fixture(scope="session")
def clustered():
    """Makes seeded vectors around `clusters` centres."""

    def make(items=600, width=16, clusters=12, seed=0):
        rng = np.random.default_rng(seed)
        centres = rng.standard_normal((clusters, width))
        return (centres[rng.integers(clusters, size=items)] + 0.4 * rng.standard_normal((items, width))).astype("f4")

    return make


@pytest.fixture(scope="session")
def small_encoder(tmp_path_factory):
    """A small random encoder, so that most tests need no download."""
    import torch
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel, BertTokenizer

    bare, folder = tmp_path_factory.mktemp("bert"), tmp_path_factory.mktemp("encoder")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(bare)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(bare)
    SentenceTransformer(str(bare), prompts={"item": "a b "}, default_prompt_name="item").save(
        str(folder), create_model_card=False
    )
    return folder
