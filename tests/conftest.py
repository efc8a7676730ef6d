import os

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads; scripts started by the tests inherit it


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    import hunter_env  # after the thread count is set

    hunter_env.warn.cache_clear()
    hunter_env._SHELF = hunter_env._Shelf()
