"""Evaluation, the reference policies and the statistics of training episodes."""

import numpy as np
import pytest
from PIL import Image

import focus_dreamer
import hunter_env
from hunter_env import Episodes, evaluate, random_policy, scripted_policy


def test_evaluation_does_not_favour_short_episodes():
    score = evaluate(random_policy(2), "toy_games:Lottery-v0", 400)
    assert score["return_mean"] == pytest.approx(11, abs=1.5) and score["return_se"] == pytest.approx(0.5, abs=0.01)
    assert (score["episodes"], score["clear_rate"]) == (400, None)


@pytest.mark.parametrize(("task", "episodes"), [("Hunter-Z4C4-v0", 520), ("Hunter-Z1C0-Z0C1-v0", 7)])
def test_reference_returns_are_those_of_evaluate(task, episodes):
    policies = {"random": random_policy(), "blind": hunter_env.blind_policy(), "scripted": scripted_policy}
    expected = {name: evaluate(policy, task, episodes)["return_mean"] for name, policy in policies.items()}
    assert hunter_env.reference_returns(task, episodes) == expected
    with pytest.raises(hunter_env.GameError, match="at least 1"):
        hunter_env.reference_returns(task, 0)


@pytest.mark.slow
def test_evaluation_starts_from_fixed_boards_that_differ_from_each_other_and_from_training():
    def first_frames():
        seen = []
        evaluate(lambda frames: seen.append(frames) or np.zeros(len(frames), int), "Hunter-Z0C4-v0", 600)
        return {frame.tobytes() for frame in [*seen[0], *seen[-1]]}

    boards = first_frames()
    assert len(boards) == 600 and boards == first_frames()
    assert not boards & {x.tobytes() for x in Episodes("Hunter-Z0C4-v0", 500, 1000, seed=0).reset()}


def test_a_game_without_an_end_gets_no_score():
    with pytest.raises(hunter_env.GameError, match="outlasts 30 steps"):
        evaluate(random_policy(2), "toy_games:Endless-v0", 1, max_steps=30)


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_long_run_keeps_a_short_curve_that_counts_every_episode():
    games = Episodes("toy_games:Counter-v0", num_envs=1, total_steps=3600, seed=0)
    games.reset()
    for _ in range(3600):
        games.step(np.zeros(1, int))
    assert games.bins[:, 0].sum() == 1200 and len(games.summary()["curve"]) == 50


def test_a_watcher_sees_each_step_of_each_episode_once():
    shown, watched = [], []

    def policy(frames):
        shown.append(frames)
        return scripted_policy(frames)

    assert evaluate(policy, "Hunter-Z1C1", 8, watch=lambda *step: watched.append(step))["clear_rate"] == 1
    for t, (before, after, done) in enumerate(watched):
        assert np.array_equal(before, shown[t]) and np.array_equal(after[~done], [*shown, after[:0]][t + 1])
        assert not np.isin(hunter_env.read_grids(after[done]), [hunter_env.ZOMBIE, hunter_env.COW]).any()
    assert sum(done.sum() for _, _, done in watched) == 8


def test_interactions_are_counted():
    counts = focus_dreamer.count_interactions(scripted_policy, "Hunter-Z1C2", 20, 0, lambda *_: None)
    assert (counts["cows_eaten"], counts["zombies_shot"]) == (2, 1) and 3 <= counts["cells_visited"] <= counts["steps"]
    counts = focus_dreamer.count_interactions(hunter_env.blind_policy(), "Hunter-Z0C2", 3, 0, lambda *_: None)
    assert counts == {"steps": 64, "cows_eaten": 0, "zombies_shot": 0, "cells_visited": 1}


def test_overlap_is_pooled_over_the_frames_that_count():
    guess, truth = np.zeros((2, 2, 2, 8, 8), int)
    truth[:, :, 0, :2], guess[0, 0, 0, :2], guess[0, 1, 0, 1:4] = [hunter_env.COW] * 3
    scores = focus_dreamer.overlap(guess, truth, np.array([[True, True], [False, False]]))
    assert list(scores) == ["cow"] and scores["cow"]["mean"] == (2 + 1) / (2 + 4)


def test_the_view_lights_the_cell_to_which_the_hunter_attends():
    frames, info = hunter_env.make_envs("Hunter-Z1C1", 1).reset(seed=0)
    attention, category = np.zeros((1, 1, 64, 64)), np.zeros((1, 64), int)
    attention[0, 0, :, 0] = 1
    attention[0, 0, (info["grid"] == hunter_env.HUNTER).argmax()] = np.eye(64)[category.size - 3]
    category[0, 10] = 1
    (picture,) = hunter_env.draw_view("Hunter-Z1C1", frames, attention, category, ["background", "thing"])
    _, red, lit = (picture[16:208, x : x + 192, 0].reshape(8, 24, 8, 24).mean((1, 3)) for x in (4, 204, 404))
    assert (red.argmax(), lit.argmax()) == (10, 61)


def test_a_film_keeps_the_colour_of_a_rare_category(tmp_path):
    env = hunter_env.HunterEnv("Hunter-Z4C4-v0")
    frames, categories = zip(*[(env.reset(seed=seed)[0], env.grid.flatten()) for seed in range(4)], strict=True)
    attention = np.random.default_rng(0).dirichlet(np.full(64, 0.3), (4, 4, 64))
    names = hunter_env.HUNTER_KINDS
    pictures = hunter_env.draw_view("Hunter-Z4C4-v0", np.array(frames), attention, np.array(categories), names)
    hunter_env.save_gif(pictures, tmp_path / "view.gif", scale=1)
    with Image.open(tmp_path / "view.gif") as film:
        for index, picture in enumerate(pictures):
            film.seek(index)
            assert np.abs(np.array(film.convert("RGB"), int) - picture).max() < 24
