"""Evaluation, the reference policies and the statistics of training episodes."""

import numpy as np
import pytest
from PIL import Image

import hunter_env
from hunter_env import Episodes, evaluate, random_policy, scripted_policy


def test_evaluation_does_not_favour_short_episodes():
    score = evaluate(random_policy(2), "toy_games:Lottery-v0", 400)
    assert score["return_mean"] == pytest.approx(11, abs=1.5) and score["return_se"] == pytest.approx(0.5, abs=0.01)
    assert (score["episodes"], score["clear_rate"]) == (400, None)


def test_evaluation_starts_from_fixed_boards_that_differ_from_each_other_and_from_training():
    def first_frames():
        seen = []
        evaluate(lambda frames: seen.append(frames) or np.zeros(len(frames), int), "Hunter-Z0C4-v0", 600)
        return {frame.tobytes() for frame in [*seen[0], *seen[-1]]}

    boards = first_frames()
    assert len(boards) == 600 and boards == first_frames()
    assert not boards & {x.tobytes() for x in Episodes("Hunter-Z0C4-v0", 500, 1000, seed=0).reset()}


def test_a_game_without_an_end_is_cut_off(monkeypatch):
    monkeypatch.setattr(hunter_env, "EVAL_MAX_STEPS", 30)
    assert evaluate(random_policy(2), "toy_games:Endless-v0", 1)["return_mean"] == 30


@pytest.mark.parametrize(("task", "best"), [("Z1C0-Z0C1", 6), ("Z1C1", 7), ("Z4C0", 9), ("Z0C4", 9), ("Z4C4", 13)])
def test_the_scripted_policy_is_near_the_maximum(task, best):
    score = evaluate(scripted_policy, f"Hunter-{task}-v0")
    assert best - 0.15 < score["return_mean"] <= best and score["clear_rate"] > 0.98


def test_blind_play_scores_what_it_does_in_the_original_game():
    assert evaluate(hunter_env.blind_policy(), "Hunter-Z4C4-v0", 2000)["return_mean"] == pytest.approx(2.3, abs=0.2)


def test_a_gif_is_enlarged_and_changes_no_score():
    assert evaluate(scripted_policy, "Hunter-Z4C4", 6, gif="a/b.gif") == evaluate(scripted_policy, "Hunter-Z4C4", 6)
    with Image.open("a/b.gif") as gif:
        assert gif.size == (256, 256) and gif.n_frames > 50


def test_a_three_step_game_logs_episodes_of_three_steps_and_no_empty_ones():
    games = Episodes("toy_games:Counter-v0", num_envs=2, total_steps=50, seed=0)
    games.reset()
    assert all((games.step(np.zeros(2, int))[1] == 1).all() for _ in range(12))
    assert games.recent == [[3, 3]] * 8
    assert games.scalars() == {"charts/episodic_return": 3, "charts/episodic_length": 3} and games.scalars() == {}
    assert games.summary() == {"curve": [[6, 3], [12, 3], [18, 3], [24, 3]]}


def test_a_long_run_keeps_a_short_curve_that_counts_every_episode():
    games = Episodes("toy_games:Counter-v0", num_envs=1, total_steps=36_000, seed=0)
    games.reset()
    for _ in range(36_000):
        games.step(np.zeros(1, int))
    assert games.bins[:, 0].sum() == 12_000 and len(games.summary()["curve"]) == 50
