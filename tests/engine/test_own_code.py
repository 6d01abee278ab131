import sys
from importlib import import_module

import pytest

from sidmill.engine.code_hash import code_files


@pytest.mark.parametrize(("folder", "beside"), [("mine", {"shop_losses.py"}), ("site-packages", set())])
def test_a_runs_fingerprint_covers_the_users_modules_that_the_recipe_imports(tmp_path, monkeypatch, folder, beside):
    sources = {
        "shop_model/__init__.py": "",
        "shop_model/recipe.py": "from sidmill import engine\nfrom . import network\nclass Mine(engine.Recipe): ...",
        "shop_model/network.py": "def build():\n    import json, shop_losses\n    from shop_model.layers import Block",
        "shop_model/layers.py": "from .network import build",
        "shop_model/unused.py": "",
        "shop_losses.py": "",
    }
    root = tmp_path / folder
    (root / "shop_model").mkdir(parents=True)
    for name, text in sources.items():
        (root / name).write_text(text)
    monkeypatch.syspath_prepend(root)
    try:
        found = {file.name for file in code_files(import_module("shop_model.recipe").Mine)}
    finally:
        for name in [name for name in sys.modules if name.startswith("shop_model")]:
            del sys.modules[name]
    assert found == {"__init__.py", "recipe.py", "network.py", "layers.py", *beside}
