import importlib
import os
import sys
from pathlib import Path

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads; scripts started by the tests inherit it


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    import hunter_env  # after the thread count is set

    hunter_env.warn.cache_clear()
    if games := sys.modules.get("ocarl_games.gymnasium_game"):
        games.IN_USE.clear()
        games.RETIRED.clear()


@pytest.fixture
def edit(monkeypatch):
    """Copies a script to my_ppo.py with one text replaced, and imports that."""

    def edited(old="", new="", script="cnn_ppo"):
        text = (Path(__file__).parents[1] / f"{script}.py").read_text()
        assert old in text
        Path("my_ppo.py").write_text(text.replace(old, new, 1))
        sys.modules.pop("my_ppo", None)
        importlib.invalidate_caches()
        return importlib.import_module("my_ppo")

    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield edited
    sys.modules.pop("my_ppo", None)
