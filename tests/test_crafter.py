"""Crafter: the adapter, and the statistics that its protocol asks for."""

import contextlib
import json
import runpy
import subprocess
import sys
from pathlib import Path

import crafter
import numpy as np
import pytest
from PIL import Image

import cnn_ppo
import hunter_env
import ocarl_ppo
import space_pretrain
from helpers import (
    ROOT,
    TINY,
    checkpoint,
    crash,
    curves,
    every_ppo_script,
    result,
    same,
    tiny,
)
from ocarl_games.crafter_game import ACHIEVEMENTS, CRAFTER_KINDS, CrafterEnv, crafter_score

# Table 4 of the paper, in Crafter's order of achievements.
TABLE_4 = {
    12.3: "9.5 0 49 0 89.7 46.1 98.5 3.5 51.4 67.2 0 0 0 .4 .6 86.1 83.5 3.2 86.9 44.1 95.6 88.1",
    3.9: ".7 0 41.6 0 93.4 2.9 85.7 .5 11.3 11.6 0 0 0 0 0 15.2 17.8 0 88.4 1.2 67.5 .5",
    4.2: ".7 0 42.3 0 89.9 3.2 71.7 .6 3.8 7.6 0 0 0 .1 0 12 10.6 .3 83 2.1 49.8 70.2",
}


@pytest.mark.parametrize("score", TABLE_4)
def test_the_score_formula_is_near_the_papers(score):
    rates = [float(x) for x in TABLE_4[score].split()]
    assert len(rates) == len(ACHIEVEMENTS) == 22
    assert crafter_score(rates) == pytest.approx(score, abs=0.5)  # the paper averages scores over seeds


def test_the_score_formula_by_hand():
    assert crafter_score([0, 99]) == pytest.approx(9) and crafter_score([100] * 22) == pytest.approx(100)


@pytest.mark.slow
def test_one_seed_gives_the_same_frames_in_another_process_whether_or_not_it_is_filmed():
    code = """
import hashlib, sys, numpy as np, hunter_env
envs, rng, digest = hunter_env.make_envs("Crafter-v0", 3), np.random.default_rng(0), hashlib.sha256()
envs.reset(seed=7)
for _ in range(300):  # into the night
    digest.update(envs.step(rng.integers(17, size=3))[0])
    sys.argv[1] == "film" and envs.render()
print(digest.hexdigest())  # and exit without closing
"""
    digests = {
        subprocess.check_output([sys.executable, "-c", code, x], cwd=ROOT, timeout=300) for x in ("film", "plain")
    }
    assert len(digests) == 1


@pytest.mark.slow
def test_the_grid_is_what_the_screen_shows():
    env, seen = CrafterEnv(), set()
    for seed in range(4):
        frame, info = env.reset(seed=seed)
        assert info["grid"].shape == (7, 9) and CRAFTER_KINDS[info["grid"][3, 4]] == "player"
        tiles = frame[:49, :63].reshape(7, 7, 9, 7, 3).swapaxes(1, 2)
        for kind in ("grass", "tree", "water"):
            same_kind = tiles[info["grid"] == CRAFTER_KINDS.index(kind)]
            assert (same_kind == same_kind[:1]).all()
            seen |= {kind} if len(same_kind) > 1 else set()
    assert seen >= {"grass", "tree"}


@pytest.mark.slow
def test_death_terminates_and_the_time_limit_truncates():
    env = CrafterEnv()
    env.reset(seed=0)
    env.game._length = 1
    assert env.step(0)[2:4] == (False, True)
    env.game._player.health = 0
    assert env.step(0)[2:4] == (True, False)


@pytest.mark.slow
def test_stats_are_what_crafters_own_recorder_writes_and_the_rates_follow_from_them():
    with contextlib.closing(hunter_env.make_episodes("Crafter-v0", 1, 1200, 0)) as games:
        games.spans["final_window"], actions = 600, np.random.default_rng(0).integers(17, size=(1200, 1))
        games.reset()
        for action in actions:
            games.step(action)
        summary, scalars = games.summary()["crafter"], games.scalars()
        twin = CrafterEnv()
        twin.game = crafter.recorder.StatsRecorder(game := twin.game, "theirs")
        game._seed = int(np.random.default_rng(games.envs.np_random_seed[0]).integers(2**31 - 1))
    twin.game.reset()
    for action in actions:
        if twin.game.step(action[0])[2]:
            break
    ours = [json.loads(line) for line in Path("stats.jsonl").read_text().splitlines()]
    assert ours[0] == json.loads(Path("theirs/stats.jsonl").read_text())
    late = [row for row, end in zip(ours, np.cumsum([row["length"] for row in ours]), strict=True) if end > 600]
    assert 0 < len(late) < len(ours)
    for span, rows in (("all", ours), ("final_window", late)):
        rates = {name: 100 * np.mean([row[f"achievement_{name}"] > 0 for row in rows]) for name in ACHIEVEMENTS}
        assert summary[span]["success_rates"] == pytest.approx(rates) and summary[span]["episodes"] == len(rows)
        assert (
            summary[span]["score"]
            == scalars[f"crafter_{span}/score"]
            == pytest.approx(crafter_score([*rates.values()]))
        )


@pytest.mark.slow
@every_ppo_script
def test_every_agent_trains_on_crafter(script):
    outcome = tiny(script, "--env-id Crafter-v0 --num-envs 1 --num-steps 128 --total-timesteps 384 --eval-episodes 1")
    assert len(outcome["crafter"]["all"]["success_rates"]) == 22 and list(outcome["eval"]) == ["Crafter-v0"]
    assert outcome["crafter"]["all"]["episodes"] == len(Path("run/stats.jsonl").read_text().splitlines())
    assert "crafter_all/score" in curves()


@pytest.mark.slow
def test_the_docs_film_has_three_panels_and_needs_a_crafter_agent():
    film = runpy.run_path(ROOT / "tools/film_crafter.py")["main"]
    with pytest.raises(SystemExit, match="not on Crafter"):
        film(ROOT / "ocarl_weights/ocarl_ppo-agent.pt", Path("film.gif"))
    tiny(ocarl_ppo, "--preset crafter --eval-episodes 1")
    film(Path("run"), Path("film.gif"))
    with Image.open("film.gif") as gif:
        assert gif.size == (600, 240) and 10 < gif.n_frames <= 140


@pytest.mark.slow
def test_space_trains_on_crafter_with_its_background_model():
    space_pretrain.main("--env-id Crafter-v0 --num-frames 200 --train-steps 150 --run-dir run".split())
    assert result()["clusters"]["num_categories"] == 8 and "losses/kl_background" in curves()
    assert result()["discovery"]["objects_per_frame"]["player"] == 1


@pytest.mark.slow
def test_a_run_that_is_resumed_twice_loses_no_episode_and_is_bit_identical(monkeypatch):
    flags = "--env-id Crafter-v0 --total-timesteps 640 --save-every 32 --eval-episodes 1"
    tiny(cnn_ppo, f"{flags} --run-dir whole")
    for at in (160, 608):  # the second crash comes episodes after its checkpoint
        crash(cnn_ppo, f"{TINY} {flags} --save-every {160 if at == 160 else 1000}", at, monkeypatch)
    tiny(cnn_ppo, flags)
    assert Path("run/stats.jsonl").read_text() == Path("whole/stats.jsonl").read_text() != ""
    assert same(checkpoint()["agent"], checkpoint("whole")["agent"])


@pytest.mark.slow
def test_crafter_needs_no_folder_for_numbas_cache_and_survives_a_damaged_one():
    code = """
import hunter_env, pathlib, sys
assert "numba" not in sys.modules  # Hunter does without it
from numba.core import caching
caching.InTreeCacheLocator.from_function = caching.UserWideCacheLocator.from_function = lambda *_: None  # read-only
hunter_env.count_actions("Crafter-v0")
import numpy as np
from ocarl_games import crafter_fast, crafter_game
pathlib.Path(crafter_fast.on_screen._cache._cache_file._index_path).touch()  # as a full disk leaves it
look = lambda *_: crafter_fast.on_screen(np.ones((64, 64), int), np.ones((64, 64), int), 9, 9).sum()
crafter_game.warm_up = look  # compiling the whole game would take half a minute
crafter_game.game_class()
print(look())
"""
    assert int(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)) == 2 * 9 * 7
