"""crafter_fast.py plays the package's game: the same worlds, frames, rewards, achievements and ground truth."""

import contextlib
import importlib.metadata
import sys

import crafter
import numpy as np
import pytest

import hunter_env
from ocarl_games import crafter_game

pytestmark = pytest.mark.slow


def both_games(seed):
    fast, plain = crafter_game.CrafterEnv().game, crafter_game.PlainGame()
    assert type(fast).__module__ == "ocarl_games.crafter_fast" and type(plain).step is crafter.Env.step
    fast._seed = plain._seed = seed
    assert np.array_equal(fast.reset(), plain.reset())
    return fast, plain


def step_both(games, action):
    ours, theirs = (game.step(action) for game in games)
    assert np.array_equal(ours[0], theirs[0]) and ours[1:3] == theirs[1:3] and ours[3].keys() == theirs[3].keys()
    for key, value in theirs[3].items():
        assert np.array_equal(ours[3][key], value), key
    return theirs


@pytest.mark.parametrize("seed", range(12))
def test_the_same_world_and_the_same_first_steps(seed):
    games = both_games(seed)
    for action in np.random.default_rng(seed).integers(17, size=40):
        step_both(games, action)
    assert games[0]._world.random.uniform() == games[1]._world.random.uniform()


def test_the_same_game_by_day_by_night_and_asleep_for_a_player_who_has_everything():
    """Random play dies young and crafts little, so this player is kept alive, stocked, and carried about."""
    seen, achieved = set(), set()
    for seed in range(100, 104):
        games, rng = both_games(seed), np.random.default_rng(seed)
        for step in range(400):
            if step % 25 == 0:
                places = np.argwhere(games[1]._world.mask(0, 64, 0, 64, "path" if step % 50 else "grass"))
                place = [(0, 1), (63, 63)][seed % 2] if step == 200 else rng.permutation(places)[0]
                amounts = {name: int(rng.integers(10)) for name in crafter.constants.items} | {"health": 9}
                for game in games:
                    game._player.inventory |= amounts | {"energy": 8 if step % 100 else 7}
                    if game._world[place][1] is None:
                        game._world.move(game._player, place)
            action = rng.choice([5, rng.integers(1, 5), rng.choice([0, 6, *range(7, 17), *range(7, 17)])])
            info = step_both(games, action)[3]
            on_screen = crafter_game.window(info["semantic"], info["player_pos"])
            seen |= {crafter_game.CRAFTER_KINDS[kind] for kind in on_screen.flat}
            seen.add((bool(games[1]._world.daylight < 0.5), games[1]._player.sleeping))
        achieved |= {name for name, count in info["achievements"].items() if count}
    assert seen >= {"void", "arrow", "skeleton", "zombie", "cow", "plant", "table", "furnace", *np.ndindex(2, 2)}
    assert len(achieved) >= 15


def test_every_sprite_and_amount_is_drawn_alike():
    games = both_games(0)
    for game in games:
        world, (x, y) = game._world, game._player.pos
        for way, direction in enumerate(game._player.all_dirs):
            world.add(crafter.objects.Arrow(world, (x - 2 + way, y - 1), direction))
        world.add(plant := crafter.objects.Plant(world, (x, y + 1)))
        plant.grown = 400
    for amount, material in enumerate(crafter.constants.materials):
        for game in games:
            game._player.inventory = dict.fromkeys(game._player.inventory, amount % 10)
            game._world[x, y + 1] = game._world[x - 2, y - 1] = material
        assert np.array_equal(games[0]._obs(), games[1]._obs())


def play():
    with contextlib.closing(hunter_env.make_envs("Crafter-v0", 2)) as envs:
        envs.reset(seed=5)
        outcomes = [envs.step(action) for action in np.random.default_rng(0).integers(17, size=(30, 2))]
    return [[frames.tobytes(), rewards.tolist(), info["grid"].tolist()] for frames, rewards, _, _, info in outcomes]


@pytest.mark.parametrize("lack", ["numba", "1.8.3"])
def test_without_it_the_plain_package_plays_and_says_why(lack, monkeypatch, capsys):
    expected = play()
    monkeypatch.delitem(sys.modules, "ocarl_games.crafter_fast")
    monkeypatch.setattr(crafter_game, "game_class", crafter_game.game_class.__wrapped__)
    if lack == "1.8.3":
        monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.8.4")
    else:
        monkeypatch.setitem(sys.modules, lack, None)
    assert play() == expected and lack in capsys.readouterr().err.split(": ")[1]
