import os

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads; scripts started by the tests inherit it


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
