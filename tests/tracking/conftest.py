import shutil
import sys
from pathlib import Path

import pytest

from sidmill.tracking.store import Store

sys.path.insert(0, str(Path(__file__).parents[1] / "engine"))  # for `toy`


@pytest.fixture
def store(empty_mlflow_project, tmp_path):
    return Store(shutil.copytree(empty_mlflow_project, tmp_path / "my project"))
