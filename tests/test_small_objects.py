"""tools/small_objects.py scores what it says it does."""

import functools
import json
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import tyro

from helpers import ROOT

tool = runpy.run_path(ROOT / "tools/small_objects.py")


def test_the_true_centres_are_where_the_frame_shows_the_squares():
    frames, truth = tool["watch"]("Squares", 0, 20)
    for frame, objects in zip(frames, truth, strict=True):
        assert [len(centres) for centres in objects.values()] == [1] * 5
        assert all(frame[int(y), int(x), 0] > 80 for ((x, y),) in objects.values())


def test_recall_by_hand():
    truth = [{"ball": np.array([[10.0, 10]])}] * 3 + [{"ball": np.empty((0, 2))}]
    boxes = [np.array([[50, 50], [13, 7]]), np.array([[10, 13.5]]), np.empty((0, 2)), np.array([[10, 10]])]
    assert tool["recall"](boxes, truth) == {"ball": pytest.approx(1 / 3)}


@pytest.mark.slow
def test_a_short_training_finds_the_largest_square_and_not_the_smallest():
    tool["main"]("Squares", "--train-steps 300 --num-categories 2", num_frames=500, out=Path("found.json"))
    found = json.loads(Path("found.json").read_text())["recall"]
    assert found["side 4"] > 0.8 and found["side 0.5"] < 0.2


@pytest.mark.parametrize("page", ["docs/your-own-game.md", "tools/small_objects.py"])
def test_the_command_that_is_shown_parses(page):
    (words,) = re.findall(r"python tools/small_objects\.py(.*)", (ROOT / page).read_text())
    call = tyro.cli(functools.wraps(tool["main"])(lambda *args, **named: named), args=shlex.split(words))
    assert call["flags"].startswith("--object-size 4")
