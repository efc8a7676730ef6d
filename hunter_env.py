"""Hunter, the game of "Object-Category Aware Reinforcement Learning" (Yi et al. 2022), and playing episodes.

    env = gym.make("hunter_env:Hunter-Z4C4-v0")
    envs = make_envs("Hunter-Z1C1-v0", num_envs=8)  # or "Crafter-v0", or "module:Id" for any Gymnasium game
    evaluate(scripted_policy, "Hunter-Z4C4-v0", gif="scripted.gif")

Hunter comes first: its rules are `HunterVectorEnv.advance`. Then come the calls by which a script plays any game.
The other games are in ocarl_games/, and load on demand. Each shows 64x64 RGB frames, and starts its next episode in
the step that ends the last. This is the one file that the scripts share, and it never imports torch.
"""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import itertools
import json
import math
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from PIL import Image, ImageColor, ImageDraw

Policy = Callable[[np.ndarray], np.ndarray]  # frames (N, 64, 64, 3) uint8 -> actions (N,)
Info = dict[str, Any]
Watcher = Callable[[np.ndarray, np.ndarray, np.ndarray], None]  # frames before and after a step, and which ended


class GameError(ValueError):
    """A game cannot be made or cannot go on. The message is one line, written for the user."""


# --------------------------------------------------------------------------------------------------------------- Hunter

# Each kind's sprite, from Crafter's assets, and the rewards.
SPRITES = {
    "background": "sand.png",
    "zombie": "zombie.png",
    "hunter": "player.png",
    "cow": "cow.png",
    "wall": "stone.png",
}
COW_REWARD = 1.0  # for each cow eaten
SHOT_REWARD = 1.0  # for each zombie shot
BITE_REWARD = -1.0  # for each bite, which also ends the episode
CLEAR_BONUS = 5.0  # once no zombie or cow is left

PAPER_TASKS = tuple(f"Hunter-{task}-v0" for task in ("Z1C0-Z0C1", "Z1C1", "Z4C0-Z0C4", "Z4C4", "Z4C0", "Z0C4"))
HUNTER_KINDS = tuple(SPRITES)
EMPTY, ZOMBIE, HUNTER, COW, WALL = range(5)
UP, DOWN, LEFT, RIGHT = range(4)
MOVE, SHOOT = 1, 5  # action 0 waits, MOVE + direction moves, SHOOT + direction shoots
NUM_ACTIONS = 9
MAX_STEPS = 64
BOARD = 8  # cells across the board
CELLS = BOARD * BOARD  # cell = BOARD * row + column
TILE = 8  # pixels across a cell
MAX_CREATURES = 49  # 64 cells, less the hunter and up to 14 walls
FRAME_SHAPE = (64, 64, 3)


def hunter_tasks(env_id: str) -> list[tuple[int, int]]:
    """The (zombies, cows) pairs that a Hunter id names. The paper's spelling, Hunter-Z1C0/Z0C1, is read too."""
    if not re.fullmatch(r"(hunter_env:)?Hunter-Z\d{1,9}C\d{1,9}([-/]Z\d{1,9}C\d{1,9})*(-v0)?", env_id):
        raise GameError(
            f"{env_id!r} is not a Hunter id: write Hunter-ZmCn[-ZmCn...]-v0 for m zombies and n cows, "
            "such as Hunter-Z1C1-v0 or Hunter-Z1C0-Z0C1-v0"
        )
    tasks = [(int(zombies), int(cows)) for zombies, cows in re.findall(r"Z(\d+)C(\d+)", env_id)]
    for zombies, cows in tasks:
        if not 1 <= zombies + cows <= MAX_CREATURES:
            raise GameError(f"{env_id} asks for {zombies + cows} creatures, but 1 to {MAX_CREATURES} fit on the board")
    return tasks


def _rays() -> np.ndarray:
    """(cell, direction, cell) bool: the cells from one cell, itself left out, to the edge."""
    rows, columns = np.divmod(np.arange(CELLS), BOARD)
    down, right = rows - rows[:, None], columns - columns[:, None]
    vertical, horizontal = right == 0, down == 0
    rays = [vertical & (down < 0), vertical & (down > 0), horizontal & (right < 0), horizontal & (right > 0)]
    return np.stack(rays, 1)


RAYS = _rays()
# (cell, direction) -> the next cell. Stepping off the board leads back to the same cell, so nothing moves.
NEIGHBOUR = np.arange(CELLS)[:, None] + RAYS.any(2) * np.array([-BOARD, BOARD, -1, 1])


def _layouts() -> np.ndarray:
    """(576, 64) bool: every equally likely way to place the two walls."""
    layouts = []
    for a_row, a_column, a_way, b_row, b_column, b_way in itertools.product(
        (1, 2), (1, 2), range(4), (4, 5, 6), (4, 5, 6), range(4)
    ):
        walls = (RAYS[BOARD * a_row + a_column, a_way] | RAYS[BOARD * b_row + b_column, b_way]).reshape(BOARD, BOARD)
        walls[a_row, a_column] = walls[b_row, b_column] = True
        if (a_way, b_way) == (DOWN, LEFT):  # these two would seal off a corner
            walls[b_row, :a_column] = False
        if (a_way, b_way) == (RIGHT, UP):
            walls[:a_row, b_column] = False
        layouts.append(walls.ravel())
    return np.array(layouts)


def _tiles() -> np.ndarray:
    """(kind, 8, 8, 3) uint8: Crafter's sprites over its sand."""
    assets = Path(str(importlib.metadata.distribution("crafter").locate_file("crafter/assets")))
    sprites = []
    for file in SPRITES.values():
        with Image.open(assets / file) as image:
            sprites.append(np.array(image.convert("RGBA").resize((TILE, TILE), Image.Resampling.LANCZOS), float))
    rgb, alpha = np.array(sprites)[..., :3], np.array(sprites)[..., 3:] / 255
    return (alpha * rgb + (1 - alpha) * rgb[EMPTY]).astype(np.uint8)


LAYOUTS = _layouts()
TILES = _tiles()


def draw(grids: np.ndarray) -> np.ndarray:
    """Grids (N, 8, 8) -> new frames (N, 64, 64, 3), gathered in one pass, a tile's line of pixels at a time."""
    lines = TILE * grids[:, :, None, :] + np.arange(TILE, dtype=np.uint8)[:, None]  # (N, row, line, column)
    return TILES.reshape(-1, TILE * 3).take(lines, axis=0).reshape(-1, *FRAME_SHAPE)


def read_grids(frames: np.ndarray) -> np.ndarray:
    """Hunter frames (..., 64, 64, 3) -> the true grids (..., 8, 8)."""
    row, column = _telling_pixel()
    return (frames[..., row::TILE, column::TILE, None, :] == TILES[:, row, column]).all(-1).argmax(-1)


@functools.cache
def _telling_pixel() -> tuple[int, int]:
    """The place in a tile where the most kinds differ in colour."""
    places = itertools.product(range(TILE), range(TILE))
    return max(places, key=lambda place: len(np.unique(TILES[:, *place], axis=0)))


class HunterVectorEnv(VectorEnv):
    """Hunter on `num_envs` boards at once. The whole state is `grid`, `steps` and the random generator."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, env_id: str = "Hunter-Z1C1-v0", num_envs: int = 1, render_mode: str | None = None) -> None:
        self.tasks = np.array(hunter_tasks(env_id))
        self.num_envs, self.render_mode = num_envs, render_mode
        self.single_observation_space = gym.spaces.Box(0, 255, FRAME_SHAPE, np.uint8)
        self.single_action_space = gym.spaces.Discrete(NUM_ACTIONS)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.grid = np.zeros((num_envs, BOARD, BOARD), np.uint8)  # the true kinds; write to it to set up a board
        self.steps = np.zeros(num_envs, np.int64)

    @functools.cached_property
    def observation_space(self) -> gym.Space:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)  # on demand: its bounds are slow to check

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        mask = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool:
            raise GameError(f"reset_mask must be {self.num_envs} booleans, not {mask.dtype} {mask.shape}")
        super().reset(seed=seed)
        self._deal(np.flatnonzero(mask))
        return draw(self.grid), self._info()

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        rewards, terminated, truncated, cleared = self.advance(actions)
        done, info = terminated | truncated, {}
        if done.any():  # laid out as Gymnasium's own vector envs do
            ended = np.flatnonzero(done)
            final_obs = np.full(self.num_envs, None, object)
            for board, frame in zip(ended, draw(self.grid[ended]), strict=True):
                final_obs[board] = frame
            final_info = {"cleared": cleared, "_cleared": done, "grid": self.grid.copy(), "_grid": done}
            info = {"final_obs": final_obs, "_final_obs": done, "final_info": final_info, "_final_info": done}
            self._deal(ended)
        return draw(self.grid), rewards, terminated, truncated, info | self._info()

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The rules: one step on every board, with no reset. Returns rewards, terminated, truncated and cleared."""
        actions = np.asarray(actions)
        whole = actions.shape == (self.num_envs,) and actions.dtype.kind in "iu"
        if not whole or actions.min() < 0 or actions.max() >= NUM_ACTIONS:
            raise GameError(f"Hunter takes {self.num_envs} whole-number actions from 0 to 8, not {actions.tolist()}")
        cells, boards = self.grid.reshape(-1, CELLS), np.arange(self.num_envs)
        here = (cells == HUNTER).argmax(1)
        shoots = actions >= SHOOT
        moves = (actions >= MOVE) & ~shoots
        way = (actions - MOVE) % 4
        if (cells[boards, here] != HUNTER).any():
            raise GameError("a board has no hunter: call reset() before step()")

        # The hunter moves...
        there = np.where(moves, NEIGHBOUR[here, way], here)
        met = cells[boards, there]
        eaten, bites = met == COW, (met == ZOMBIE).astype(np.int64)
        cells[boards, here] = EMPTY
        cells[boards, np.where(eaten | (met == EMPTY), there, here)] = HUNTER

        # ...or shoots, through everything.
        shot = shoots[:, None] & RAYS[here, way] & (cells == ZOMBIE)
        cells[shot] = EMPTY

        # The zombies of a board move one after another, in random order; the boards move together.
        owner, origins = np.nonzero(cells == ZOMBIE)
        origins = origins[np.argsort(owner + self.np_random.random(len(owner)))]
        targets = NEIGHBOUR[origins, self.np_random.integers(4, size=len(owner))]
        turns = np.arange(len(owner)) - np.searchsorted(owner, owner)
        for turn in range(turns.max(initial=-1) + 1):
            now = turns == turn
            board, origin, target = owner[now], origins[now], targets[now]
            met = cells[board, target]
            bites[board] += met == HUNTER
            cells[board, origin] = EMPTY
            cells[board, np.where(met == EMPTY, target, origin)] = ZOMBIE

        self.steps += 1
        cleared = ~((cells == ZOMBIE) | (cells == COW)).any(1)
        terminated = cleared | (bites > 0)
        rewards = COW_REWARD * eaten + SHOT_REWARD * shot.sum(1) + BITE_REWARD * bites + CLEAR_BONUS * cleared
        return rewards, terminated, (self.steps >= MAX_STEPS) & ~terminated, cleared

    def render(self) -> Any:
        return tuple(draw(self.grid))

    def state_dict(self) -> Info:
        return {"grid": self.grid.tolist(), "ages": self.steps.tolist(), "rng": self.np_random.bit_generator.state}

    def load_state_dict(self, state: Info) -> bool:
        """Returns whether the open episodes go on, which in some games they cannot."""
        self.grid[:], self.steps[:] = state["grid"], state["ages"]
        self.np_random.bit_generator.state = state["rng"]
        return True

    def _deal(self, boards: np.ndarray) -> None:
        """Start new episodes on these boards."""
        rng, count = self.np_random, len(boards)
        walls = LAYOUTS[rng.integers(len(LAYOUTS), size=count)]
        zombies, cows = self.tasks[rng.integers(len(self.tasks), size=count)].T[..., None]
        rank = (rng.random((count, CELLS)) + walls).argsort(1).argsort(1)  # the free cells in random order, walls last
        kinds = np.select([walls, rank == 0, rank <= zombies, rank <= zombies + cows], [WALL, HUNTER, ZOMBIE, COW])
        self.grid[boards], self.steps[boards] = kinds.reshape(-1, BOARD, BOARD), 0

    def _info(self) -> Info:
        return {"grid": self.grid.copy(), "_grid": np.ones(self.num_envs, bool)}


class HunterEnv(gym.Env):
    """One Hunter board as a plain Gymnasium env."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, env_id: str = "Hunter-Z1C1-v0", render_mode: str | None = None) -> None:
        self.boards, self.render_mode = HunterVectorEnv(env_id, 1), render_mode
        self.observation_space = self.boards.single_observation_space
        self.action_space = self.boards.single_action_space

    @property
    def grid(self) -> np.ndarray:
        """(8, 8): the true kinds; write to it to set up a board."""
        return self.boards.grid[0]

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.boards.np_random = self.np_random
        return self.boards.reset()[0][0], {"grid": self.grid.copy()}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        reward, terminated, truncated, cleared = (x.item() for x in self.boards.advance(np.array([action])))
        return draw(self.boards.grid)[0], reward, terminated, truncated, {"grid": self.grid.copy(), "cleared": cleared}

    def render(self) -> Any:
        return draw(self.boards.grid)[0] if self.render_mode else None


for _id in set(PAPER_TASKS) - set(gym.registry):
    gym.register(_id, "hunter_env:HunterEnv", vector_entry_point="hunter_env:HunterVectorEnv", kwargs={"env_id": _id})
if "Crafter-v0" not in gym.registry:
    gym.register("Crafter-v0", "ocarl_games.crafter_game:CrafterEnv")

# ------------------------------------------------------------------------------------------------- Yardsticks on Hunter


def random_policy(num_actions: int = NUM_ACTIONS, seed: int = 0) -> Policy:
    """A policy that picks every action equally often."""
    rng = np.random.default_rng(seed)
    return lambda frames: rng.integers(num_actions, size=len(frames))


def blind_policy(seed: int = 0) -> Policy:
    """A Hunter policy that shoots at random. A return below its own shows no use of the picture."""
    rng = np.random.default_rng(seed)
    return lambda frames: rng.integers(SHOOT, NUM_ACTIONS, size=len(frames))


def scripted_policy(frames: np.ndarray) -> np.ndarray:
    """Near-perfect Hunter: shoot what is in line, else take the shortest safe way to a cow or a line of fire."""
    return _scripted_actions(read_grids(frames))


def _scripted_actions(grids: np.ndarray) -> np.ndarray:
    cells = grids.reshape(-1, CELLS)
    boards, here, zombies = np.arange(len(cells)), (cells == HUNTER).argmax(1), cells == ZOMBIE
    adjacent = zombies[boards[:, None], NEIGHBOUR[here]]  # (N, direction): these could bite next, so they go first
    in_line = (RAYS[here] & zombies[:, None]).sum(2) + BOARD * adjacent

    free = ~zombies & (cells != WALL)
    safe = free & ~zombies[:, NEIGHBOUR].any(2)
    goal = safe & ((cells == COW) | (zombies.astype(np.float32) @ RAYS.any(1).astype(np.float32) > 0))
    distance = np.where(goal, 0, CELLS).T.astype(np.int16, order="C")  # (cell, N): whole rows are quick to gather
    while True:  # breadth-first, on all boards at once
        nearer = np.where(safe.T, np.minimum(distance, distance[NEIGHBOUR].min(1) + 1), distance)
        if (nearer == distance).all():
            break
        distance = nearer
    options = np.column_stack([here, NEIGHBOUR[here]])  # where actions 0 to 4 lead
    cost = (distance.T + 100 * ~safe + 1000 * ~free)[boards[:, None], options]
    return np.where(in_line.any(1), SHOOT + in_line.argmax(1), cost.argmin(1))


def _hunter_references(env_id: str, episodes: int, seed: int) -> dict[str, float]:
    """What `evaluate` gives the random, blind and scripted policies, found without drawing a frame."""
    policies = {"random": random_policy(seed=seed), "blind": blind_policy(seed), "scripted": _scripted_actions}
    totals = dict.fromkeys(policies, 0.0)
    for (name, policy), first in itertools.product(policies.items(), range(0, episodes, HUNTER_GAME.batch)):
        envs = HunterVectorEnv(env_id, min(HUNTER_GAME.batch, episodes - first))
        envs.reset(seed=evaluation_seed(seed, first))
        playing, actions = np.ones(envs.num_envs, bool), np.zeros(envs.num_envs, np.int64)
        while playing.any():
            actions[playing] = policy(envs.grid[playing])
            rewards, terminated, truncated, _ = envs.advance(actions)
            totals[name] += float(rewards[playing].sum())
            envs._deal(np.flatnonzero(terminated | truncated))  # as `step` does, so that the random numbers agree
            playing &= ~(terminated | truncated)
    return {name: total / episodes for name, total in totals.items()}


def _shots_beside_cows(frames: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Of these steps: how many shoot a zombie while a cow is on the board, and how many could have."""
    cells = read_grids(frames).reshape(-1, CELLS)
    in_line = (RAYS[(cells == HUNTER).argmax(1)] & (cells == ZOMBIE)[:, None]).any(2)  # (N, direction)
    chances = in_line & (cells == COW).any(1, keepdims=True)
    taken = chances & (actions[:, None] == SHOOT + np.arange(4))
    return np.array([taken.sum(), chances.any(1).sum()])


def _hunters_pixel(frame: np.ndarray) -> np.ndarray:
    return TILE * np.argwhere(read_grids(frame) == HUNTER)[0] + TILE // 2


# ---------------------------------------------------------------------------------------------------- Training episodes


@functools.cache
def warn(message: str) -> None:
    """Tell the user, once."""
    print(message, file=sys.stderr, flush=True)


class Episodes:
    """Plays the episodes of a training run and keeps their statistics, in memory that does not grow with the run."""

    CURVE_POINTS = 50
    PATIENCE = 20_000  # steps without any reward, after which it says so

    def __init__(self, env_id: str, num_envs: int, total_steps: int, seed: int, folder: str = ".") -> None:
        self.env_id, self.total_steps, self.seed, self.folder = env_id, total_steps, seed, Path(folder)
        self.envs: Any = make_envs(env_id, num_envs, seed)
        self.steps, self.rewarded = 0, False
        self.under_way = False  # until the episodes are under way, `reset` must come before `step`
        self.running = np.zeros((num_envs, 2))  # return and length so far
        self.bins = np.zeros((self.CURVE_POINTS, 2))  # episodes and summed return, by the step at which they ended
        self.recent: list[list[float]] = []

    def reset(self) -> np.ndarray:
        """Start new episodes: after a resume, other ones than the run began with."""
        self.running[:], self.under_way = 0, True
        return self.envs.reset(seed=self.seed + (self.steps << 64))[0]

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        frames, rewards, terminated, truncated, info = self.envs.step(actions)
        self.steps += len(actions)
        self.rewarded = self.rewarded or bool(rewards.any())
        if not self.rewarded and self.steps >= min(self.PATIENCE, self.total_steps):
            warn(f"{self.env_id} has paid no reward yet, so there is nothing to learn from: is it too hard to explore?")
        self.running[:, 0] += info.get("score", rewards)  # what the game paid, before any wrapper changed it
        self.running[:, 1] += 1
        for env in np.flatnonzero(terminated | truncated).tolist():
            self.end_episode(env, info)
        return frames, rewards, terminated, truncated, info

    def end_episode(self, env: int, info: Info) -> None:
        total, length = self.running[env].tolist()
        self.running[env] = 0
        self.recent.append([total, length])
        self.bins[(min(self.steps, self.total_steps) - 1) * self.CURVE_POINTS // self.total_steps] += 1, total

    def scalars(self) -> dict[str, float]:
        """For TensorBoard: means over the episodes that ended since the last call."""
        if not self.recent:
            return {}
        total, length = np.mean(self.recent, 0).tolist()
        self.recent = []
        return {"charts/episodic_return": total, "charts/episodic_length": length}

    def summary(self) -> Info:
        """For result.json. `curve` is a list of [step, mean return]."""
        ends = [(i + 1) * self.total_steps // self.CURVE_POINTS for i in range(self.CURVE_POINTS)]
        curve = [[end, float(f"{total / n:.6g}")] for end, (n, total) in zip(ends, self.bins, strict=True) if n]
        return {"curve": curve} if self.rewarded else {"curve": curve, "never_rewarded": True}

    def state_dict(self) -> Info:
        counts = {"steps": self.steps, "rewarded": self.rewarded}
        return counts | {"running": self.running.tolist(), "bins": self.bins.tolist()} | self.envs.state_dict()

    def load_state_dict(self, state: Info) -> None:
        self.steps, self.running[:], self.bins[:] = state["steps"], state["running"], state["bins"]
        self.rewarded = state.get("rewarded", bool(self.bins[:, 1].any()))
        self.under_way = self.envs.load_state_dict(state)

    def close(self) -> None:
        self.envs.close()


# ------------------------------------------------------------------------------------------------- From an id to a game


class Game(NamedTuple):
    """All that differs between the kinds of game. The first argument of each function is a task's id."""

    make_env: Callable[[str], gym.Env]
    make_envs: Callable[[str, int, int], VectorEnv]  # ..., how many, and a seed for what happens before their reset
    make_evaluation_envs: Callable[[str, int, int], VectorEnv]  # these may stand still after one episode
    code: Callable[[str], str]  # the version of its code
    count_actions: Callable[[str], int]  # it also refuses a game that cannot be played
    training: type[Episodes] = Episodes
    kinds: tuple[str, ...] = ()  # the names of the numbers in `info["grid"]`, which is for scoring only
    tile: int = 0  # pixels across a tile of that grid
    players_pixel: Callable[[np.ndarray], Any] | None = None  # a frame -> the row and column of the player
    test_tasks: tuple[str, ...] = ()  # evaluated beside the training task
    episodes: int = 50  # of a final evaluation
    batch: int = 25  # episodes evaluated side by side
    filmed: int = 2  # episodes in a GIF


HUNTER_GAME = Game(
    make_env=HunterEnv,
    make_envs=lambda env_id, count, _: HunterVectorEnv(env_id, count),
    make_evaluation_envs=lambda env_id, count, _: HunterVectorEnv(env_id, count),
    code=lambda _: code_id(__file__),
    count_actions=lambda _: NUM_ACTIONS,
    kinds=HUNTER_KINDS,
    tile=TILE,
    players_pixel=_hunters_pixel,
    test_tasks=("Hunter-Z4C4-v0",),  # the paper's (Fig. 5)
    episodes=500,
    batch=500,
    filmed=5,
)


def is_hunter(env_id: str) -> bool:
    """Whether the id is meant for Hunter, rightly spelled or not."""
    return bool(re.match(r"(hunter_env:)?hunter(?![a-z]|[\w.]*:)", env_id, re.IGNORECASE))


def canonical_id(env_id: str) -> str:
    """The one spelling under which a task's results are stored."""
    if is_hunter(env_id):
        return "-".join(["Hunter", *(f"Z{zombies}C{cows}" for zombies, cows in hunter_tasks(env_id)), "v0"])
    if re.fullmatch(r"Fetch\w+-v\d+", env_id):
        return f"gymnasium_robotics:{env_id}"
    return "Crafter-v0" if re.fullmatch(r"(hunter_env:)?Crafter(-v0)?", env_id) else env_id


def load_games(file: str) -> Any:
    """A file of ocarl_games/."""
    if not Path(__file__).with_name("ocarl_games").is_dir():
        raise GameError("Hunter ids look like Hunter-Z1C1-v0. Any other game needs ocarl_games/ beside hunter_env.py")
    return importlib.import_module(f"ocarl_games.{file}")


def game_for(env_id: str) -> Game:
    if is_hunter(env_id):
        return HUNTER_GAME
    return load_games("crafter_game" if canonical_id(env_id) == "Crafter-v0" else "gymnasium_game").GAME


def game_of(env_id: str) -> str:
    """The name up to its first hyphen (Hunter, Crafter, MiniGrid). The tasks of one game can share a detector."""
    module, _, name = env_id.rpartition(":")
    name = name.partition("-")[0]
    is_ours = is_hunter(env_id) or canonical_id(env_id) == "Crafter-v0"
    return f"{module or 'other'}:{name}" if name.lower() in ("hunter", "crafter") and not is_ours else name


def to_frame(picture: np.ndarray) -> np.ndarray:
    """An RGB uint8 picture of any size -> a new 64x64 frame, each pixel the mean of the area it covers."""
    return np.array(Image.fromarray(picture).resize(FRAME_SHAPE[:2], Image.Resampling.BOX))


def as_batch(frames: Any) -> np.ndarray:
    """A frame or several -> a new array (N, 64, 64, 3). Refuses anything else."""
    frames = np.asarray(frames)
    if frames.dtype != np.uint8 or frames.shape[-3:] != FRAME_SHAPE or frames.ndim > 4 or not frames.size:
        raise ValueError(
            f"an agent takes uint8 frames of shape (64, 64, 3) or (N, 64, 64, 3), not {frames.dtype} {frames.shape}; "
            "hunter_env.to_frame resizes an RGB picture"
        )
    return frames.reshape(-1, *FRAME_SHAPE).copy()


def make_env(env_id: str) -> gym.Env:
    return game_for(env_id).make_env(env_id)


def make_envs(env_id: str, num_envs: int, seed: int = 0) -> VectorEnv:
    """A vector env with same-step autoreset. A frame that it has handed out is never written again."""
    if num_envs < 1:
        raise GameError(f"num_envs must be at least 1, not {num_envs}")
    return game_for(env_id).make_envs(env_id, num_envs, seed)


def make_episodes(env_id: str, num_envs: int, total_steps: int, seed: int, folder: str = ".") -> Episodes:
    return game_for(env_id).training(env_id, num_envs, total_steps, seed, folder)


def make_robot(args: Any) -> Any:
    return load_games("robot").make_robot(args)


def game_code(env_id: str) -> str:
    return game_for(env_id).code(env_id)


def count_actions(env_id: str, *others: str) -> int:
    """How many actions a game has. Raises GameError unless it and the others can be played, and have that many."""
    count = game_for(env_id).count_actions(env_id)
    for other in others:
        if (theirs := game_for(other).count_actions(other)) != count:
            raise GameError(f"{other} has {theirs} actions, but an agent for {env_id} has {count}")
    return count


# --------------------------------------------------------------------------------------------------- Names and versions

WEIGHTS = Path(__file__).resolve().with_name("ocarl_weights")


def fingerprint(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text)


def distinct_name(text: str) -> str:
    """`file_name` in ASCII, with a hash wherever two texts could share it."""
    plain = re.sub(r"[^\w.-]", "_", text, flags=re.ASCII)
    if re.fullmatch(r"([\w.]+:)?[\w.-]+", text, re.ASCII):
        return plain
    return f"{plain}-{hashlib.sha256(text.encode(errors='surrogateescape')).hexdigest()[:6]}"


@functools.cache
def _syntax_id(source: bytes) -> str:
    def outline(node: Any) -> Any:
        if isinstance(node, list):
            return [outline(part) for part in node if matters(part)]
        if isinstance(node, ast.AST):  # without empty fields and an import's laziness, which vary with Python's version
            parts = {name: x for name, x in ast.iter_fields(node) if x not in (None, []) and name != "is_lazy"}
            return [type(node).__name__, {name: outline(x) for name, x in parts.items()}]
        return repr(node)

    def matters(node: Any) -> bool:
        match node:
            case ast.Expr(ast.Constant()) | ast.Constant("") | ast.AnnAssign(ast.Name("PRESETS")):
                return False
        return True

    return fingerprint(outline(ast.parse(source)))


def code_id(*files: str | Path) -> str:
    """A hash of the files' syntax trees, without docstrings, and without the presets, which a run stores."""
    return fingerprint([_syntax_id(Path(file).read_bytes()) for file in files])


@functools.cache
def version(code: str | None) -> str:
    """The name under which a `code_id`, or several joined by +, is compared. Releases that train alike share one."""
    names = {"": "v1"}  # the first files did not name their code
    for path in WEIGHTS.glob("versions.json"):
        for name, files in json.loads(path.read_bytes()).items():
            names |= dict.fromkeys(itertools.chain(*files.values()), name)
    return "+".join(name for name, _ in itertools.groupby(names.get(x, x) for x in (code or "").split("+")))


def lineage(then: str | None, now: str) -> tuple[str, bool]:
    """A run's codes once `now` has joined them, and whether it differs from the last."""
    codes, now = (then or "v1").split("+"), now.split("+")[-1]
    return "+".join(codes if codes[-1] == now else [*codes, now]), version(codes[-1]) != version(now)


# ----------------------------------------------------------------------------------------------------------- Evaluation

MAX_EVAL_STEPS = 200_000  # of one episode


def evaluation_seed(seed: int, episode: int = 0) -> int:
    """Above any seed that the scripts accept for training, and apart for each run's."""
    return 2**40 + 2**20 * seed + episode


def evaluation_ids(env_id: str, given: Sequence[str] = ()) -> tuple[str, ...]:
    """The ids given, as stored; without any, the training task and its game's test tasks."""
    return tuple(dict.fromkeys(map(canonical_id, given or [env_id, *game_for(env_id).test_tasks])))


def evaluate(
    policy: Policy,
    env_id: str,
    episodes: int | None = None,
    seed: int = 0,
    gif: str | Path | None = None,
    view: Callable[[np.ndarray], Info] | None = None,
    watch: Watcher | None = None,
    max_steps: int = MAX_EVAL_STEPS,
) -> Info:
    """Play a seed's unseen episodes to their end: `return_mean`, `return_se`, `episodes` and Hunter's rates.

    Each env plays exactly one episode; taking the first to finish would favour short ones. The policy is shown the
    frames of the envs still playing. `watch` is told of each of their steps, so a policy with memory can drop the
    rows that ended. `view` turns frames into the arguments of `draw_view`, for a second film beside `gif`.
    """
    game, hunter = game_for(env_id), is_hunter(env_id)
    episodes = game.episodes if episodes is None else episodes
    if episodes < 1:
        raise GameError(f"episodes must be at least 1, not {episodes}")
    returns, cleared, shots = np.zeros(episodes), 0, np.zeros(2, int)
    films: list[list[np.ndarray]] = [[] for _ in range(min(game.filmed, episodes))]
    watch = filming(films, watch) if gif else watch
    for first in range(0, episodes, game.batch):
        count, start = min(game.batch, episodes - first), evaluation_seed(seed, first)
        with contextlib.closing(game.make_evaluation_envs(env_id, count, start)) as envs:
            frames, _ = envs.reset(seed=start)
            playing, actions = np.ones(count, bool), np.zeros(count, np.int64)
            for _ in range(max_steps):
                before = frames[playing]
                actions[playing] = policy(before)
                frames, rewards, terminated, truncated, info = envs.step(actions)
                done = playing & (terminated | truncated)
                returns[first : first + count] += playing * info.get("score", rewards)
                if hunter:
                    shots += _shots_beside_cows(before, actions[playing])
                    cleared += sum(info["final_info"]["cleared"][env] for env in np.flatnonzero(done))
                if watch:
                    after = [info["final_obs"][env] if done[env] else frames[env] for env in np.flatnonzero(playing)]
                    watch(before, np.stack(after), done[playing])
                playing &= ~done
                if not playing.any():
                    break
        if playing.any():
            advice = "raise --eval-max-steps, or give the game a time limit"
            raise GameError(f"an episode of {env_id} outlasts {max_steps:,} steps: {advice}")
    if gif:
        save_films(env_id, np.concatenate(films), Path(gif), view)
    score = {
        "return_mean": float(returns.mean()),
        "return_se": float(returns.std(ddof=1) / episodes**0.5) if episodes > 1 else None,
        "episodes": episodes,
        "clear_rate": float(cleared / episodes) if hunter else None,
    }
    return score | ({"shot_rate": float(shots[0] / shots[1])} if shots[1] else {})


def reference_returns(env_id: str, episodes: int, seed: int = 0, max_steps: int = MAX_EVAL_STEPS) -> dict[str, float]:
    """The mean returns that `evaluate` gives random play and, on Hunter, blind and scripted play."""
    if is_hunter(env_id) and episodes > 0:
        return _hunter_references(env_id, episodes, seed)
    policy = random_policy(count_actions(env_id), seed)
    return {"random": evaluate(policy, env_id, episodes, seed, max_steps=max_steps)["return_mean"]}


def number_style(values: Sequence[float], digits: int = 2) -> str:
    """A format with this many decimals or, where all of them would show as 0.00, with significant digits."""
    return ".2g" if 0 < max(map(abs, values)) < 0.005 else f".{digits}f"


def evaluate_run(play: Callable[..., Info], args: Any, folder: Path | None) -> Info:
    """Score a run's tasks by its flags, and print them. `play` takes the arguments of `evaluate` after the policy.

    Without a folder it plays a fifth of the episodes. With one it plays all, films them, and adds the references.
    """
    scores, references = {}, {}
    for env_id in args.eval_env_ids:
        episodes = math.ceil((args.eval_episodes or game_for(env_id).episodes) / (1 if folder else 5))
        task = {"env_id": env_id, "episodes": episodes, "seed": args.seed, "max_steps": args.eval_max_steps}
        gif = folder / "videos" / f"{distinct_name(env_id)}.gif" if folder and args.capture_video else None
        score = scores[env_id] = play(gif=gif, **task)
        if folder:
            references[env_id] = reference_returns(**task)
            print(describe(env_id, score, references[env_id]) + (f"; filmed in {gif}" if gif else ""))
    if not folder:
        print("evaluation: " + ", ".join(f"{task} {x['return_mean']:.3g}" for task, x in scores.items()), flush=True)
    return {"eval": scores, "references": references}


def describe(env_id: str, score: Info, references: dict[str, float]) -> str:
    style = number_style([score["return_mean"], *references.values()])
    error = "" if score["return_se"] is None else f" +- {score['return_se']:{style}}"
    cleared = "" if score["clear_rate"] is None else f", {score['clear_rate']:.0%} cleared"
    others = ", ".join(f"{name} {mean:{style}}" for name, mean in references.items())
    return f"{env_id}: return {score['return_mean']:{style}}{error}{cleared} ({others})"


# -------------------------------------------------------------------------------------------------------------- Filming

LONGEST_FILM = 500  # frames of one episode


def filming(films: list[list[np.ndarray]], other: Watcher | None) -> Watcher:
    """A watcher that keeps the frames of the first episodes, and tells another watcher too."""
    rolling = list(films)  # those still being played, which are the first rows of each step

    def watch(before: np.ndarray, after: np.ndarray, done: np.ndarray) -> None:
        for row, film in enumerate(rolling):
            if len(film) < LONGEST_FILM:
                film.append(before[row].copy())
            if done[row]:
                film += [after[row].copy()] * 3  # the end lingers
        rolling[:] = [film for row, film in enumerate(rolling) if not done[row]]
        if other:
            other(before, after, done)

    return watch


def save_films(env_id: str, frames: np.ndarray, gif: Path, view: Callable[[np.ndarray], Info] | None) -> None:
    save_gif(list(frames), gif)
    if view:
        save_gif(draw_view(env_id, frames, **view(frames)), gif.with_stem(f"{gif.stem}-view"), scale=1)


def draw_view(
    env_id: str,
    frames: np.ndarray,
    attention: np.ndarray,
    category: np.ndarray | None = None,
    names: Sequence[str] = (),
) -> list[np.ndarray]:
    """Each frame beside what an agent made of it: `category` (T, cells), and `attention` (T, heads, cells, cells).

    Each head gets a panel with the player's row of attention, or the mean row in a game whose player is unknown.
    """
    players_pixel, across = game_for(env_id).players_pixel, math.isqrt(attention.shape[2])
    places = np.minimum(np.arange(FRAME_SHAPE[0]) // (FRAME_SHAPE[0] // across), across - 1)
    cell_at = across * places[:, None] + places  # (64, 64): each pixel's cell
    hues = [ImageColor.getrgb(f"hsv({360 * c // (len(names) - 1)},90%,100%)") for c in range(len(names) - 1)]
    colours = np.array([(0, 0, 0), *hues])
    pictures = []
    for t, frame in enumerate(frames):
        panels = {"frame": frame}
        if category is not None:
            panels["detected categories"] = 0.35 * frame + 0.65 * colours[category[t, cell_at]]
        looks = attention[t, :, cell_at[*players_pixel(frame)]] if players_pixel else attention[t].mean(1)
        for head, weights in enumerate(looks, 1):
            light = weights[cell_at, None] ** 0.5  # the root keeps an even spread visible
            whose = "player's" if players_pixel else "mean"
            panels[f"{whose} attention, head {head}"] = (0.25 + 0.75 * light) * frame + 60 * light
        pictures.append(_lay_out(panels, list(zip(names[1:], hues, strict=True))))
    return pictures


def _lay_out(panels: dict[str, np.ndarray], legend: Sequence[tuple[str, Any]]) -> np.ndarray:
    """Titled panels, three to a row, above a legend of names in their colours, six to a row."""
    width, height, line = 200, 212, 14  # of a panel with its title, and of a line of the legend
    top_of_legend = height * math.ceil(len(panels) / 3)
    image = Image.new("RGB", (width * min(3, len(panels)), top_of_legend + line * math.ceil(len(legend) / 6)))
    pen = ImageDraw.Draw(image)
    for i, (title, panel) in enumerate(panels.items()):
        x, y = width * (i % 3) + 4, height * (i // 3)
        image.paste(Image.fromarray(panel.clip(0, 255).astype(np.uint8).repeat(3, 0).repeat(3, 1)), (x, y + 16))
        pen.text((x, y + 2), title, "white")
    for c, (name, colour) in enumerate(legend):
        pen.text((4 + width // 2 * (c % 6), top_of_legend + line * (c // 6)), f"{c + 1} {name}", colour)
    return np.array(image)


def save_gif(frames: Sequence[np.ndarray], path: str | Path, scale: int = 4) -> None:
    images = [Image.fromarray(frame.repeat(scale, 0).repeat(scale, 1)) for frame in frames]
    images = [image.quantize(method=Image.Quantize.MAXCOVERAGE) for image in images]  # keeps rare colours
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    images[0].save(path, format="GIF", save_all=True, append_images=images[1:], duration=200, loop=0)
