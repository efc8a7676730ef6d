"""Hunter's rules, boards, pictures and Gymnasium interfaces."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import ndimage

import hunter_env
from helpers import ROOT
from hunter_env import COW, HUNTER, WALL, ZOMBIE, GameError, make_envs

WAIT, UP, DOWN, LEFT, RIGHT, SHOOT_UP, SHOOT_DOWN, SHOOT_LEFT, SHOOT_RIGHT = range(9)


def board(picture):
    """Rows from the top left, as in "H.C/#Z"; a spare cow in the far corner keeps the episode going."""
    grid = np.zeros((8, 8), np.uint8)
    grid[7, 7] = COW * (not picture.endswith("!"))
    for row, line in enumerate(picture.rstrip("!").split("/")):
        grid[row, : len(line)] = [".ZHC#".index(letter) for letter in line]
    return grid


def play(picture, action, copies=1, steps=0):
    envs = make_envs("Hunter-Z1C1-v0", copies)
    envs.reset(seed=0)
    envs.grid[:], envs.steps[:] = board(picture), steps
    _, rewards, terminated, truncated, info = envs.step(np.full(copies, action))
    done = (terminated | truncated)[:, None, None]
    return np.where(done, info.get("final_info", info)["grid"], info["grid"]), rewards, terminated, truncated


@pytest.mark.parametrize(
    ("before", "action", "after", "reward", "ends"),
    [
        ("/.H", WAIT, "/.H", 0, False),
        ("/.H", UP, ".H", 0, False),
        ("/.H", DOWN, "//.H", 0, False),
        ("/.H", LEFT, "/H", 0, False),
        ("/.H", RIGHT, "/..H", 0, False),
        ("H#", RIGHT, "H#", 0, False),
        ("H", UP, "H", 0, False),
        ("/H", LEFT, "/H", 0, False),
        (".......H", RIGHT, ".......H", 0, False),
        ("///////H", DOWN, "///////H", 0, False),
        ("HC", RIGHT, ".H", 1, False),
        ("HC!", RIGHT, ".H!", 6, True),
        ("H#CZ..ZZ", SHOOT_RIGHT, "H#C", 3, False),
        ("Z.H", SHOOT_LEFT, "..H", 1, False),
        ("Z//H", SHOOT_UP, "//H", 1, False),
        ("H//Z!", SHOOT_DOWN, "H!", 6, True),
        ("Z#H/#", SHOOT_RIGHT, "Z#H/#", 0, False),  # behind the hunter
        ("Z#/#/.H", SHOOT_UP, "Z#/#/.H", 0, False),  # in the next column
        ("ZC/CH", WAIT, "ZC/CH", 0, False),  # cows block a zombie
    ],
)
def test_one_step_on_a_set_up_board(before, action, after, reward, ends):
    grids, rewards, terminated, truncated = play(before, action, copies=20)
    assert (grids == board(after)).all()
    assert set(rewards) == {reward} and set(terminated) == {ends} and not truncated.any()


def test_walking_into_a_zombie_is_fatal_and_the_zombie_may_still_bite():
    grids, rewards, terminated, _ = play("ZH/#", LEFT, copies=4000)
    assert terminated.all() and (grids == board("ZH/#")).all()
    assert set(rewards) == {-1, -2} and (rewards == -2).mean() == pytest.approx(0.25, abs=0.03)


def test_a_zombie_picks_each_direction_equally_and_stays_when_it_bites():
    grids, rewards, terminated, _ = play("/.ZH", WAIT, copies=4000)
    assert (grids == ZOMBIE).mean(0)[[0, 2, 1, 1], [1, 1, 0, 1]] == pytest.approx([0.25] * 4, abs=0.03)
    assert (terminated == (grids[:, 1, 1] == ZOMBIE)).all() and (rewards == -1.0 * terminated).all()


def test_a_bite_and_a_meal_add_up():
    _, rewards, terminated, _ = play("ZCH/#", LEFT, copies=200)
    assert set(rewards[terminated]) == {0} and set(rewards[~terminated]) == {1}


def test_zombies_move_one_after_another():
    grids, *_ = play("ZZ.#H/###", WAIT, copies=20_000)  # the left one can follow only if the right one went first
    assert (grids[:, 0, 0] != ZOMBIE).mean() == pytest.approx(1 / 2 / 4 / 4, abs=0.005)


@pytest.mark.parametrize(
    ("picture", "steps", "expected"),
    [("HC", 62, (False, False)), ("HC", 63, (False, True)), ("HC!", 63, (True, False))],
)
def test_the_64th_step_truncates_unless_it_terminates(picture, steps, expected):
    _, _, terminated, truncated = play(picture, RIGHT, steps=steps)
    assert (terminated[0], truncated[0]) == expected


def test_the_576_layouts():
    walls = hunter_env.LAYOUTS.sum(1)
    assert (len(walls), walls.min(), walls.max(), walls.mean()) == (576, 4, 14, 8.6875)
    assert all(ndimage.label(~layout.reshape(8, 8))[1] == 1 for layout in hunter_env.LAYOUTS)
    dealt = make_envs("Hunter-Z1C1-v0", 10_000).reset(seed=0)[1]["grid"] == WALL
    assert {x.tobytes() for x in dealt} == {x.tobytes() for x in hunter_env.LAYOUTS}


@pytest.mark.parametrize("seed", range(8))
def test_what_random_play_can_never_do(seed):
    rng = np.random.default_rng(seed)
    zombies, cows = rng.integers(1, 25, 2) if seed else (25, 24)
    envs = make_envs(f"Hunter-Z{zombies}C{cows}-v0", 32)
    before = envs.reset(seed=seed)[1]["grid"]
    for _ in range(100):
        frames, rewards, terminated, truncated, info = envs.step(rng.integers(9, size=32))
        done, now = terminated | truncated, info["grid"]
        after = np.where(done[:, None, None], info.get("final_info", info)["grid"], now)
        removed = np.isin(before, (ZOMBIE, COW)).sum((1, 2)) - np.isin(after, (ZOMBIE, COW)).sum((1, 2))
        assert ((after == HUNTER).sum((1, 2)) == 1).all() and ((after == WALL) == (before == WALL)).all()
        assert not ((after == COW) & (before != COW)).any()
        assert (rewards == removed)[~terminated].all() and (rewards != removed)[terminated].all()
        assert ((now == ZOMBIE).sum((1, 2))[done] == zombies).all() and ((now == COW).sum((1, 2))[done] == cows).all()
        assert (frames.reshape(32, 8, 8, 8, 8, 3).swapaxes(2, 3) == hunter_env.TILES[now]).all()
        before = now


def test_the_tiles_have_the_original_games_colours():
    original = [(215, 199.6, 128.7), (141.6, 155.9, 102.3), (159.4, 165.7, 125.4), (186.1, 166.4, 115.8), [126.5] * 3]
    assert hunter_env.TILES.mean((1, 2)) == pytest.approx(np.array(original), abs=0.051)


# The original game (github.com/albertcity/OCARL), 20,000 random episodes: mean +- standard error, and percentages.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "mean_return", "length", "cleared", "died"),
    [
        ("Z1C0-Z0C1", (2.108, 0.021), (44.55, 0.17), 37.0, 10.4),
        ("Z1C1", (1.002, 0.016), (51.48, 0.15), 10.5, 21.3),
        ("Z4C0-Z0C4", (1.049, 0.015), (48.45, 0.17), 4.8, 29.6),
        ("Z4C4", (1.301, 0.015), (34.97, 0.19), 0.02, 59.3),
        ("Z4C0", (1.300, 0.020), (32.36, 0.18), 9.3, 60.3),
        ("Z0C4", (0.760, 0.006), (63.98, 0.01), 0.1, 0),
    ],
)
def test_random_play_matches_the_original_game(task, mean_return, length, cleared, died):
    envs, rng = make_envs(f"Hunter-{task}-v0", 20_000), np.random.default_rng(0)
    envs.reset(seed=1)
    totals, playing = np.zeros((4, 20_000)), np.ones(20_000, bool)
    for _ in range(64):
        rewards, terminated, _, won = envs.advance(rng.integers(9, size=20_000))
        totals += playing * np.array([rewards, playing, won, terminated & ~won])
        playing &= ~terminated
    shares = [(x / 100, np.sqrt(x / 100 * (1 - x / 100) / 20_000)) for x in (cleared, died)]
    for ours, (theirs, error) in zip(totals.mean(1), [mean_return, length, *shares], strict=True):
        assert abs(ours - theirs) <= 3.5 * np.sqrt(2) * error


def test_a_mixed_task_deals_each_pair_equally_and_repeats_with_its_seed():
    a, b, c = (make_envs("Hunter-Z1C0-Z0C1-v0", 2000).reset(seed=seed)[1]["grid"] for seed in (3, 3, 4))
    assert (a == b).all() and (a != c).any()
    assert (np.isin(a, (ZOMBIE, COW)).sum((1, 2)) == 1).all()
    assert (a == COW).sum() / 2000 == pytest.approx(0.5, abs=0.04)


def test_autoreset_is_in_the_same_step_and_frames_are_never_written_again():
    envs = make_envs("Hunter-Z1C1-v0", 2)
    first, _ = envs.reset(seed=0)
    kept = first.copy()
    envs.grid[:] = board("HC!"), board("HC")
    frames, _, _, _, info = envs.step(np.array([RIGHT, RIGHT]))
    assert envs.metadata["autoreset_mode"] == gym.vector.AutoresetMode.SAME_STEP
    assert info["_final_obs"].tolist() == info["final_info"]["cleared"].tolist() == [True, False]
    assert (info["final_obs"][0] == hunter_env.draw(board(".H!")[None])[0]).all() and info["final_obs"][1] is None
    assert (info["grid"][0] == ZOMBIE).sum() == 1 and frames in envs.observation_space
    assert (first == kept).all()


@pytest.mark.parametrize("env_id", hunter_env.PAPER_TASKS)
def test_gymnasium_accepts_the_single_env_and_it_is_the_same_game(env_id):
    env, envs = gym.make(f"hunter_env:{env_id}", render_mode="rgb_array"), gym.make_vec(env_id, 1)
    check_env(env.unwrapped)
    assert (env.reset(seed=5)[0] == envs.reset(seed=5)[0][0]).all()
    for action in (DOWN, LEFT, SHOOT_UP):
        one, batch = env.step(action), envs.step(np.array([action]))
        assert one[1:4] == tuple(x[0] for x in batch[1:4])
        if one[2]:
            break
        assert (one[0] == batch[0][0]).all()


@pytest.mark.parametrize("actions", [[9], [-1], [1.5], [1, 1]])
def test_an_action_that_does_not_exist_is_refused(actions):
    envs = make_envs("Hunter-Z1C1-v0", 1)
    envs.reset(seed=0)
    with pytest.raises(GameError, match="0 to 8"):
        envs.step(actions)


def test_ten_cows_are_ten_cows():
    assert (make_envs("Hunter-Z1C10-v0", 1).reset(seed=0)[1]["grid"] == COW).sum() == 10


@pytest.mark.parametrize("spelling", ["Hunter-Z1C0/Z0C1", "Hunter-Z1C0/Z0C1-v0", "hunter_env:Hunter-Z1C0-Z0C1-v0"])
def test_the_papers_spelling_is_read(spelling):
    assert hunter_env.canonical_id(spelling) == "Hunter-Z1C0-Z0C1-v0"


@pytest.mark.parametrize(
    ("env_id", "advice"),
    [
        *(
            (x, "Hunter-ZmCn.*Hunter-Z1C1-v0")
            for x in ("hunter-z1c1", "Hunter", "Hunter-Z1-v0", "Hunter-Z1C1-v1", "Huntr")
        ),
        *((x, "1 to 49") for x in ("Hunter-Z40C40-v0", "Hunter-Z0C0-v0", "Hunter-Z1C1-Z25C25-v0")),
    ],
)
def test_a_wrong_id_gets_advice(env_id, advice):
    with pytest.raises(GameError, match=advice):
        make_envs(env_id, 1)


def test_hunter_env_never_imports_torch():
    code = "import sys, hunter_env; hunter_env.make_envs('Hunter-Z1C1-v0', 1); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "False\n"


def test_a_reset_mask_resets_its_boards_alone():
    envs = hunter_env.make_envs("Hunter-Z0C4-v0", 4)
    envs.reset(seed=0)
    before = envs.step(np.zeros(4, int))[0]
    after, _ = envs.reset(options={"reset_mask": np.array([True, False, False, True])})
    assert (before != after).any((1, 2, 3)).tolist() == [True, False, False, True]
    assert envs.steps.tolist() == [0, 1, 1, 0]
    with pytest.raises(hunter_env.GameError, match="4 booleans"):
        envs.reset(options={"reset_mask": np.array([0, 3])})


@pytest.mark.slow
def test_scripted_play_finds_its_way_on_a_larger_board():
    text = (ROOT / "hunter_env.py").read_text().replace("BOARD = 8 ", "BOARD = 16 ").replace("TILE = 8 ", "TILE = 4 ")
    larger = {"__file__": str(ROOT / "hunter_env.py")}
    exec(text, larger)
    assert larger["CELLS"] == 256 and larger["reference_returns"]("Hunter-Z0C4-v0", 50)["scripted"] > 8.5
