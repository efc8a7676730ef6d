"""The games of "Object-Category Aware Reinforcement Learning" (Yi et al. 2022), and playing episodes of them.

    envs = make_envs("Hunter-Z1C1-v0", num_envs=8)  # or "Crafter-v0", or "module:Id" for any Gymnasium game
    env = gym.make("hunter_env:Hunter-Z4C4-v0")
    evaluate(scripted_policy, "Hunter-Z4C4-v0", gif="scripted.gif")

Every game shows 64x64 RGB frames, takes discrete actions and starts its next episode in the step that ends the last.
Hunter and Crafter put the true kind of each tile in `info["grid"]`, for scoring only. The rules are in docs/games.md.
This is the one file that the scripts share, and it never imports torch.

Contents:
    1. Hunter                   HunterVectorEnv, whose `advance` is the rules; HunterEnv
    2. Yardsticks on Hunter     the blind and scripted policies; scores against the true grid
    3. Crafter                  CrafterEnv, CrafterVectorEnv, Achievements
    4. Any Gymnasium game       PixelGame
    5. From an id to a game     Game, game_for, make_envs
    6. Evaluation               evaluate, reference_returns
    7. Filming                  Film, draw_view
    8. Training episodes        Episodes
"""

import contextlib
import functools
import hashlib
import itertools
import json
import math
import multiprocessing.util
import os
import re
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import crafter
import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from PIL import Image, ImageColor, ImageDraw

Policy = Callable[[np.ndarray], np.ndarray]  # frames (N, 64, 64, 3) uint8 -> actions (N,)
Info = dict[str, Any]
Watcher = Callable[[np.ndarray, np.ndarray, np.ndarray], None]  # frames before and after a step, and which ended
FRAME_SHAPE = (64, 64, 3)
STOP_SIGNALS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]  # Windows lacks the last


class GameError(ValueError):
    """A game cannot be made or cannot go on. The message is one line, written for the user."""


@functools.cache
def warn(message: str) -> None:
    """Tell the user, once."""
    print(message, file=sys.stderr, flush=True)


# ------------------------------------------------------------------------------------------------------------ 1. Hunter

PAPER_TASKS = tuple(f"Hunter-{task}-v0" for task in ("Z1C0-Z0C1", "Z1C1", "Z4C0-Z0C4", "Z4C4", "Z4C0", "Z0C4"))
HUNTER_KINDS = ("background", "zombie", "hunter", "cow", "wall")
EMPTY, ZOMBIE, HUNTER, COW, WALL = range(5)
UP, DOWN, LEFT, RIGHT = range(4)
MOVE, SHOOT = 1, 5  # action 0 waits, MOVE + direction moves, SHOOT + direction shoots
NUM_ACTIONS = 9
MAX_STEPS = 64
BOARD = 8  # cells across the board
CELLS = BOARD * BOARD  # cell = BOARD * row + column
TILE = 8  # pixels across a cell
MAX_CREATURES = 49  # 64 cells, less the hunter and up to 14 walls
CLEAR_BONUS = 5.0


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
    sprites = []
    for name in ("sand", "zombie", "player", "cow", "stone"):
        with Image.open(crafter.constants.root / "assets" / f"{name}.png") as image:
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
    """Hunter frames (..., 64, 64, 3) -> the true grids (..., 8, 8). A tile's centre pixel tells its kind."""
    middle = TILE // 2
    return (frames[..., middle::TILE, middle::TILE, None, :] == TILES[:, middle, middle]).all(-1).argmax(-1)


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
        rewards = CLEAR_BONUS * cleared + eaten + shot.sum(1) - bites
        return rewards, terminated, (self.steps >= MAX_STEPS) & ~terminated, cleared

    def render(self) -> Any:
        return tuple(draw(self.grid))

    def state_dict(self) -> Info:
        return {"grid": self.grid.tolist(), "ages": self.steps.tolist(), "rng": self.np_random.bit_generator.state}

    def load_state_dict(self, state: Info) -> None:
        self.grid[:], self.steps[:] = state["grid"], state["ages"]
        self.np_random.bit_generator.state = state["rng"]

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


# ---------------------------------------------------------------------------------------------- 2. Yardsticks on Hunter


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
    in_line = (RAYS[here] & zombies[:, None]).sum(2) + 8 * adjacent

    free = ~zombies & (cells != WALL)
    safe = free & ~zombies[:, NEIGHBOUR].any(2)
    goal = safe & ((cells == COW) | (zombies.astype(np.float32) @ RAYS.any(1).astype(np.float32) > 0))
    distance = np.where(goal, 0, CELLS).T.astype(np.int8, order="C")  # (cell, N): whole rows are quick to gather
    while True:  # breadth-first, on all boards at once
        nearer = np.where(safe.T, np.minimum(distance, distance[NEIGHBOUR].min(1) + 1), distance)
        if (nearer == distance).all():
            break
        distance = nearer
    options = np.column_stack([here, NEIGHBOUR[here]])  # where actions 0 to 4 lead
    cost = (distance.T + 100 * ~safe + 1000 * ~free)[boards[:, None], options]
    return np.where(in_line.any(1), SHOOT + in_line.argmax(1), cost.argmin(1))


def _hunter_references(env_id: str, episodes: int) -> dict[str, float]:
    """What `evaluate` gives the random, blind and scripted policies, found without drawing a frame."""
    policies = {"random": random_policy(), "blind": blind_policy(), "scripted": _scripted_actions}
    totals = dict.fromkeys(policies, 0.0)
    for (name, policy), first in itertools.product(policies.items(), range(0, episodes, HUNTER_BATCH)):
        count = min(HUNTER_BATCH, episodes - first)
        envs = HunterVectorEnv(env_id, count)
        envs.reset(seed=EVAL_SEED + first)
        playing, actions = np.ones(count, bool), np.zeros(count, np.int64)
        while playing.any():
            actions[playing] = policy(envs.grid[playing])
            rewards, terminated, truncated, _ = envs.advance(actions)
            totals[name] += float(rewards[playing].sum())
            envs._deal(np.flatnonzero(terminated | truncated))  # as `step` does, so that the random numbers agree
            playing &= ~(terminated | truncated)
    return {name: total / episodes for name, total in totals.items()}


def count_interactions(policy: Policy, env_id: str, episodes: int, watch: Watcher | None = None) -> Info:
    """What a policy does to Hunter's objects in the episodes that `evaluate` plays: means per episode."""
    totals = dict.fromkeys(("steps", "cows_eaten", "zombies_shot", "cells_visited"), 0)
    visited = np.zeros((0, BOARD, BOARD), bool)

    def count(before: np.ndarray, after: np.ndarray, done: np.ndarray) -> None:
        nonlocal visited
        was, now = read_grids(before), read_grids(after)
        visited = (visited if len(visited) else was == HUNTER) | (now == HUNTER)
        gone = [(was == kind).sum() - (now == kind).sum() for kind in (COW, ZOMBIE)]
        for name, more in zip(totals, [len(done), *gone, visited[done].sum()], strict=True):
            totals[name] += int(more)
        visited = visited[~done]
        if watch:
            watch(before, after, done)

    hunter_tasks(env_id)
    evaluate(policy, env_id, episodes, watch=count)
    return {name: total / episodes for name, total in totals.items()}


def action_events(frames: np.ndarray) -> dict[str, np.ndarray]:
    """Hunter frames -> for `cow`, `zombie` and `hit`, the actions (N, 9) that would eat, walk into or shoot one."""
    cells = read_grids(frames).reshape(-1, CELLS)
    here = (cells == HUNTER).argmax(1)
    ahead = np.take_along_axis(cells, NEIGHBOUR[here], 1)  # (N, direction)
    events = {name: np.zeros((len(cells), NUM_ACTIONS), bool) for name in ("cow", "zombie", "hit")}
    events["cow"][:, 1:SHOOT] = ahead == COW
    events["zombie"][:, 1:SHOOT] = ahead == ZOMBIE
    events["hit"][:, SHOOT:] = (RAYS[here] & (cells == ZOMBIE)[:, None]).any(2)
    return events


def _shots_beside_cows(frames: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Of these steps: how many shoot a zombie while a cow is on the board, and how many could have."""
    chances = action_events(frames)["hit"] & (read_grids(frames) == COW).any((1, 2))[:, None]
    return np.array([chances[np.arange(len(actions)), actions].sum(), chances.any(1).sum()])


def overlap(guess: np.ndarray, truth: np.ndarray, counts: np.ndarray) -> Info:
    """Kind -> the intersection over union of Hunter grids (T, N, 8, 8), pooled, with its standard error over the N."""
    scores: Info = {}
    for kind, name in enumerate(HUNTER_KINDS[1:], 1):
        a, b = ((grids == kind) & counts[..., None, None] for grids in (guess, truth))
        both, either = (a & b).sum((0, 2, 3)), (a | b).sum((0, 2, 3))
        if either.any():
            iou = both.sum() / either.sum()
            scores[name] = {"mean": float(iou), "se": float(np.linalg.norm(both - iou * either) / either.sum())}
    return scores


def _hunters_attention(frames: np.ndarray, attention: np.ndarray) -> np.ndarray:
    row, column = np.divmod((read_grids(frames) == HUNTER).reshape(-1, CELLS).argmax(1), BOARD)
    return _attention_from(attention, TILE * column + TILE // 2, TILE * row + TILE // 2)


def _attention_from(attention: np.ndarray, x: Any, y: Any) -> np.ndarray:
    """(T, heads, cells, cells) -> (T, heads, cells): the row of the cell that holds each frame's pixel (x, y)."""
    across = math.isqrt(attention.shape[2])
    side = FRAME_SHAPE[0] // across
    return attention[np.arange(len(attention)), :, across * (y // side) + x // side]


# ----------------------------------------------------------------------------------------------------------- 3. Crafter

CRAFTER_KINDS = ("void", *crafter.constants.materials, "player", "cow", "zombie", "skeleton", "arrow", "plant")
ACHIEVEMENTS = tuple(crafter.constants.achievements)


def _window(world: np.ndarray, position: np.ndarray) -> np.ndarray:
    """The (9, 7) part of a map, indexed [x, y], that is on screen. Beyond the map's edge it is 0, "void"."""
    (x, y), padded = position, np.zeros((world.shape[0] + 8, world.shape[1] + 6), np.uint8)
    padded[4:-4, 3:-3] = world
    return padded[x : x + 9, y : y + 7]


class _Crafter(crafter.Env):
    """The package's game, made repeatable."""

    def __init__(self) -> None:
        super().__init__(seed=0)

    def _balance_chunk(self, chunk: Any, objs: Any) -> None:
        # Crafter draws the creature to despawn from a set, whose order follows memory addresses.
        super()._balance_chunk(chunk, sorted(objs, key=lambda creature: tuple(creature.pos)))


def _crafter_game() -> Any:
    """crafter_fast.py's game where it can be had, and else the package's. They give the same frames."""
    try:
        import crafter_fast
    except ImportError as error:
        warn(f"Crafter runs several times slower without crafter_fast.py, numba and crafter 1.8.3: {error}.")
        return _Crafter()
    return crafter_fast.Game()


class CrafterEnv(gym.Env):
    """The `crafter` package behind Gymnasium's interface. `info["grid"]` holds the 7x9 tiles on screen."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.game, self.render_mode = _crafter_game(), render_mode
        self.observation_space = gym.spaces.Box(0, 255, FRAME_SHAPE, np.uint8)
        self.action_space = gym.spaces.Discrete(len(crafter.constants.actions))
        self.actions: list[int] = []  # of this episode

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self._make_world(int(self.np_random.integers(2**31 - 1)))
        return self.frame, self._info(self.game._sem_view())

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        self.actions.append(int(action))
        frame, reward, done, raw = self.game.step(action)
        self.frame, info, died = np.ascontiguousarray(frame), self._info(raw["semantic"]), raw["discount"] == 0
        if done:
            info["achievements"] = np.array([raw["achievements"][name] for name in ACHIEVEMENTS], np.int64)
        return self.frame, float(reward), died, bool(done) and not died, info

    def render(self) -> Any:
        return self.frame.copy()  # drawing again would change the game: night noise comes from the world's generator

    @property
    def progress(self) -> Info:
        """The episode so far, in plain values. Setting it plays the episode again up to the same step."""
        return {"world": self.game._seed, "actions": list(self.actions), "rng": self.np_random.bit_generator.state}

    @progress.setter
    def progress(self, progress: Info) -> None:
        self._make_world(progress["world"])
        for action in progress["actions"]:
            self.step(action)
        self.np_random.bit_generator.state = progress["rng"]

    def _make_world(self, seed: int) -> None:
        self.game._seed, self.game._episode, self.actions = seed, 0, []
        self.frame = np.ascontiguousarray(self.game.reset())

    def _info(self, semantic: np.ndarray) -> Info:
        return {"grid": _window(semantic, self.game._player.pos).T.copy()}


def _crafter_worker() -> gym.Env:
    """Leave the stop signals to the parent, which needs its workers until it has saved; never outlive it."""
    parent = multiprocessing.parent_process()
    if parent is not None and multiprocessing.current_process().daemon:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115  (errors travel to the parent; a lost parent is no news)
        threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()  # type: ignore[func-returns-value]
    return CrafterEnv()


class CrafterVectorEnv(AsyncVectorEnv):
    """Crafter in one worker process per env. A dead worker raises GameError, and closing never waits for one."""

    def __init__(self, num_envs: int) -> None:
        if num_envs > 256:
            raise GameError(f"Crafter takes a process for each env: ask for 256 at most, not {num_envs}")
        first = CrafterEnv()
        first.reset(seed=0), first.step(0)  # compile once, not in every worker
        context = "fork" if sys.platform == "linux" else None  # forked workers share the parent's memory
        with self._watch():
            super().__init__([_crafter_worker] * num_envs, context=context, autoreset_mode=AutoresetMode.SAME_STEP)
        for process in self.processes:  # if `close` is never called, Python's exit would wait on a SIGTERM they ignore
            multiprocessing.util.Finalize(self, process.kill, exitpriority=0)

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        with self._watch():
            return super().reset(seed=_spread(seed, self.num_envs), options=options)

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        with self._watch():
            return super().step(actions)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        with self._watch():
            return super().call(name, *args, **kwargs)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        for process in self.processes:
            process.kill()
            process.join()
        for pipe in filter(None, self.parent_pipes):
            pipe.close()

    @contextlib.contextmanager
    def _watch(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError) as error:
            self.close()
            raise GameError("a Crafter worker process died (killed, or out of memory?)") from error


def _crafter_workers(_env_id: str, num_envs: int) -> VectorEnv:
    if multiprocessing.current_process().daemon:  # such as a Pool's worker, which may start no processes
        return _PixelVectorEnv(CrafterEnv, num_envs)
    return CrafterVectorEnv(num_envs)


def crafter_score(success_rates: Sequence[float]) -> float:
    """Crafter's score: the geometric mean of 1 + each success rate in percent, less 1."""
    return float(np.expm1(np.log1p(success_rates).mean()))


class Achievements:
    """Crafter's statistics over a whole run and over its final window. `stats_file` gets each episode, as Crafter's."""

    SPANS = ("all", "final_window")

    def __init__(self, stats_file: Path | None) -> None:
        self.stats_file = stats_file
        self.totals = np.zeros((len(self.SPANS), 2 + len(ACHIEVEMENTS)))  # episodes, return, then successes

    def add(self, total: float, length: int, counts: np.ndarray, in_window: bool) -> None:
        episode = [1, total, *(counts > 0)]
        self.totals[0] += episode
        if in_window:
            self.totals[1] += episode
        if self.stats_file:
            named = {f"achievement_{name}": count for name, count in zip(ACHIEVEMENTS, counts.tolist(), strict=True)}
            with self.stats_file.open("a") as file:
                file.write(json.dumps({"length": length, "reward": round(total, 1), **named}) + "\n")

    def summary(self) -> Info:
        summaries: Info = {}
        for span, (episodes, total, *successes) in zip(self.SPANS, self.totals.tolist(), strict=True):
            rates = [100 * count / episodes for count in successes] if episodes else []
            summaries[span] = {
                "episodes": int(episodes),
                "return_mean": total / episodes if episodes else None,
                "score": crafter_score(rates) if episodes else None,
                "success_rates": dict(zip(ACHIEVEMENTS, rates, strict=False)),
            }
        return summaries

    def scalars(self) -> dict[str, float]:
        scalars: dict[str, float] = {}
        for span, summary in self.summary().items():
            if summary["episodes"]:
                rates = {"score": summary["score"], **summary["success_rates"]}
                scalars |= {f"crafter_{span}/{name}": rate for name, rate in rates.items()}
        return scalars


# ------------------------------------------------------------------------------------------------ 4. Any Gymnasium game


def to_frame(picture: np.ndarray) -> np.ndarray:
    """An RGB uint8 picture of any size -> a new 64x64 frame, each pixel the mean of the area it covers."""
    return np.array(Image.fromarray(picture).resize(FRAME_SHAPE[:2], Image.Resampling.BOX))


class _Score(gym.Wrapper):
    """Sits under all of a game's wrappers, and notes the rewards as the game itself pays them."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.paid: list[Any] = []

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self.paid.append(outcome[1])
        return outcome


class _Shelf:
    """Keeps closed envs for reuse until none is in use, since closing one may shut a library that all of them share."""

    def __init__(self) -> None:
        self.in_use: weakref.WeakSet[gym.Env] = weakref.WeakSet()
        self.idle: dict[tuple[str, bool], list[gym.Env]] = {}

    def take(self, env_id: str, rendered: bool) -> gym.Env:
        idle = self.idle.get((env_id, rendered))
        env = idle.pop() if idle else _make(env_id, **({"render_mode": "rgb_array"} if rendered else {}))
        self.in_use.add(env)
        return env

    def put_back(self, env: gym.Env, env_id: str, rendered: bool) -> None:
        self.in_use.discard(env)
        self.idle.setdefault((env_id, rendered), []).append(env)
        if not self.in_use:
            idle, self.idle = self.idle, {}
            for unused in itertools.chain(*idle.values()):
                unused.close()


_SHELF = _Shelf()


def _make(env_id: str, **options: Any) -> gym.Env:
    advice = "Ids look like Hunter-ZmCn-v0 (Hunter-Z1C1-v0), Crafter-v0 or module:Id (minigrid:MiniGrid-Empty-8x8-v0)"
    if not re.fullmatch(r"(\w[^:]*:)?[^:]+", env_id):
        raise GameError(f"cannot make {env_id!r}. {advice}")
    try:
        with _games_own_code(env_id):
            return gym.make(env_id, disable_env_checker=True, **options)
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        cause = _one_line(error.__cause__ or error)
        raise GameError(f"{env_id} needs a package that is not installed or on PYTHONPATH: {cause}") from error
    except gym.error.Error as error:
        raise GameError(f"cannot make {env_id!r}: {_one_line(error)} {advice}") from error


@contextlib.contextmanager
def _games_own_code(env_id: str) -> Iterator[None]:
    """Names the old Gym API. Any other error gets a note, by which the scripts know to show its traceback."""
    try:
        yield
    except Exception as error:
        if re.search(r"\(expected 5, got 4\)|reset\(\) got an unexpected keyword argument", str(error)):
            raise _old_api(env_id) from error
        error.add_note(f"This was raised by the game, {env_id}.")
        raise


def _old_api(env_id: str) -> GameError:
    return GameError(
        f"{env_id} follows the old Gym API: reset(seed, options) must return (observation, info), "
        "and step (observation, reward, terminated, truncated, info)"
    )


class PixelGame(gym.Wrapper):
    """A Gymnasium game seen through 64x64 frames: its observation if that is an RGB image, else its rendering.

    Where the game's wrappers change a reward, `info["score"]` is the game's own. Its other infos are dropped:
    nothing reads them, and batching fails on those whose types vary.
    """

    def __init__(self, env_id: str) -> None:
        self.env_id, self.rendered, self.closed = env_id, False, False
        super().__init__(_SHELF.take(env_id, rendered=False))
        seen, actions = self.env.observation_space, self.env.action_space
        if not isinstance(actions, gym.spaces.Discrete):
            self.close()
            kind = "continuous" if isinstance(actions, gym.spaces.Box) else type(actions).__name__
            raise GameError(f"{env_id} has {kind} actions, but these agents need one Discrete action space")
        self._choose_picture(seen)
        self.first_action = int(actions.start)
        self.observation_space = gym.spaces.Box(0, 255, FRAME_SHAPE, np.uint8)
        self.action_space = gym.spaces.Discrete(int(actions.n))

        lowest: Any = self.env
        while isinstance(getattr(lowest, "env", None), gym.Wrapper):
            lowest = lowest.env
        if isinstance(lowest, gym.Wrapper) and not isinstance(lowest, _Score):
            lowest.env = _Score(lowest.env)
            lowest = lowest.env
        self.paid = lowest.paid if isinstance(lowest, _Score) else []

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        with _games_own_code(self.env_id):
            outcome = self.env.reset(seed=None if seed is None else seed % 2**31, options=options)  # fits a C int
        if not (isinstance(outcome, tuple | list) and len(outcome) == 2):
            raise _old_api(self.env_id)
        return self._frame(outcome[0]), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        self.paid.clear()
        with _games_own_code(self.env_id):
            seen, reward, terminated, truncated, _ = self.env.step(self.first_action + int(action))
        reward = self._number(reward)
        scalar = self.paid and all(np.size(x) == 1 for x in self.paid)  # else a wrapper is what makes it a score
        score = sum(map(self._number, self.paid)) if scalar else reward
        info = {} if score == reward else {"score": score}
        return self._frame(seen), reward, bool(terminated), bool(truncated and not terminated), info

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            _SHELF.put_back(self.env, self.env_id, self.rendered)

    def _choose_picture(self, seen: gym.Space) -> None:
        shape = seen.shape or ()
        is_rgb = seen.dtype == np.uint8 and shape[-1:] == (3,)
        what = f"{seen.dtype} {shape}" if shape else type(seen).__name__
        self.stacked = False
        if is_rgb and len(shape) == 3:
            return
        if "rgb_array" in self.env.metadata.get("render_modes", ()):
            _SHELF.put_back(self.env, self.env_id, rendered=False)
            self.env, self.rendered = _SHELF.take(self.env_id, rendered=True), True
            warn(f"{self.env_id} observes {what}, not one RGB picture: the agent sees its rendering, frame by frame.")
        elif is_rgb and len(shape) == 4:
            self.stacked = True
            warn(f"{self.env_id} observes a stack of {shape[0]} pictures: the agent sees only the newest.")
        else:
            self.close()
            raise GameError(
                f"{self.env_id} draws nothing that an agent can see: it observes {what}, "
                "but needs one uint8 (H, W, 3) picture or render_mode='rgb_array'"
            )

    def _number(self, reward: Any) -> float:
        value = np.asarray(reward)
        if value.size != 1 or value.dtype.kind not in "biuf" or not np.isfinite(value).all():
            raise GameError(f"{self.env_id} paid the reward {_one_line(repr(reward))}, which is not one finite number")
        return float(value.item())

    def _frame(self, observation: Any) -> np.ndarray:
        try:
            with _games_own_code(self.env_id):
                picture = np.asarray(self.env.render() if self.rendered else observation)
        except (gym.error.DependencyNotInstalled, ImportError, NotImplementedError) as error:
            raise GameError(f"{self.env_id} draws nothing: {_one_line(error)}") from error
        if self.stacked:
            picture = picture[-1]
        if picture.dtype.kind == "f" and self.rendered and 0 <= picture.min() <= picture.max() <= 1:
            picture = np.rint(255 * picture).astype(np.uint8)
        if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[2] not in (3, 4):
            raise GameError(
                f"{self.env_id} draws nothing usable: {picture.dtype} {picture.shape}, "
                "not (H, W, 3) of uint8 or of floats from 0 to 1"
            )
        return to_frame(picture[..., :3])

    def try_out(self) -> None:
        """Play a step, so that a game's faults show before a run begins."""
        first, _ = self.reset(seed=0)
        brightest = max(first.max(), self.step(0)[0].max())
        if 0 < brightest < 32:
            warn(
                f"{self.env_id} shows nearly black frames (values up to {brightest} of 255). If they are codes rather "
                "than colours, wrap the game so that it shows a picture, as MiniGrid's RGBImgObsWrapper does."
            )


def _own_scores(rewards: np.ndarray, info: Info) -> np.ndarray:
    """A vector env's rewards, as the games paid them before any wrapper changed them."""
    for part in (info, info.get("final_info", {})):
        if "score" in part:
            rewards = np.where(part["_score"], part["score"], rewards)
    return rewards


class _PixelVectorEnv(SyncVectorEnv):
    """Envs that take turns in this process."""

    def __init__(self, make: Callable[[], gym.Env], num_envs: int) -> None:
        super().__init__([make] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        return super().reset(seed=_spread(seed, self.num_envs), options=options)


def _one_line(error: BaseException | str) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _spread(seed: Any, count: int) -> Any:
    """One seed per env. Gymnasium's own seed + i would let the runs with seeds 1 and 2 share all envs but one."""
    return np.random.SeedSequence(seed).generate_state(count, np.uint64).tolist() if isinstance(seed, int) else seed


# ---------------------------------------------------------------------------------------------- 5. From an id to a game

HUNTER_BATCH = 500  # boards evaluated side by side


@dataclass(frozen=True)
class Game:
    """All that differs between the kinds of game. The defaults are those of a game that we know nothing about."""

    make_env: Callable[[str], gym.Env] = PixelGame
    make_envs: Callable[[str, int], VectorEnv] = lambda env_id, n: _PixelVectorEnv(lambda: PixelGame(env_id), n)
    make_workers: Callable[[str, int], VectorEnv] | None = None  # the same envs, each in a process of its own
    make_evaluation_envs: Callable[[str, int], VectorEnv] = lambda env_id, n: _one_episode_each(env_id, n)
    references: Callable[[str, int], dict[str, float]] = lambda env_id, episodes: _random_reference(env_id, episodes)
    true_kinds: tuple[tuple[str, ...], int] | None = None  # the names in `info["grid"]`, and a tile's side in pixels
    test_tasks: tuple[str, ...] = ()  # evaluated beside the training task
    episodes: int = 50  # of a final evaluation
    batch: int = 25  # episodes evaluated side by side
    filmed: int = 2  # episodes in a GIF
    can_be_cleared: bool = False
    shots: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None  # frames, actions -> taken and possible
    has_achievements: bool = False
    replayable: bool = False  # its envs have a `progress`, from which an open episode can be played again
    whose_attention: str = "mean"  # what a video shows of it: (T, heads, cells, cells) -> (T, heads, cells)
    attention: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda frames, attention: attention.mean(2)


HUNTER_GAME = Game(
    make_env=HunterEnv,
    make_envs=HunterVectorEnv,
    make_evaluation_envs=HunterVectorEnv,
    references=_hunter_references,
    true_kinds=(HUNTER_KINDS, TILE),
    test_tasks=("Hunter-Z4C4-v0",),  # the paper's (Fig. 5)
    episodes=500,
    batch=HUNTER_BATCH,
    filmed=5,
    can_be_cleared=True,
    shots=_shots_beside_cows,
    whose_attention="hunter's",
    attention=_hunters_attention,
)
CRAFTER_GAME = Game(
    make_env=lambda _: CrafterEnv(),
    make_envs=lambda _, n: _PixelVectorEnv(CrafterEnv, n),
    make_workers=_crafter_workers,
    true_kinds=(CRAFTER_KINDS, 7),
    has_achievements=True,
    replayable=True,
    whose_attention="player's",
    attention=lambda frames, attention: _attention_from(attention, 31, 24),  # the camera keeps the player there
)

for _id in PAPER_TASKS:
    if _id not in gym.registry:
        gym.register(
            _id, "hunter_env:HunterEnv", vector_entry_point="hunter_env:HunterVectorEnv", kwargs={"env_id": _id}
        )
if "Crafter-v0" not in gym.registry:
    gym.register("Crafter-v0", "hunter_env:CrafterEnv")


def is_hunter(env_id: str) -> bool:
    """Whether the id is meant for Hunter, rightly spelled or not."""
    return bool(re.match(r"(hunter_env:)?hunter(?![a-z]|[\w.]*:)", env_id, re.IGNORECASE))


def is_crafter(env_id: str) -> bool:
    return env_id.removeprefix("hunter_env:") == "Crafter-v0"


def game_for(env_id: str) -> Game:
    if is_hunter(env_id):
        return HUNTER_GAME
    return CRAFTER_GAME if is_crafter(env_id) else Game()


def canonical_id(env_id: str) -> str:
    """The spelling under which results are stored: hyphenated for Hunter, as given for other games."""
    if not is_hunter(env_id):
        return env_id
    return "-".join(["Hunter", *(f"Z{zombies}C{cows}" for zombies, cows in hunter_tasks(env_id)), "v0"])


def game_of(env_id: str) -> str:
    """The name up to its first hyphen (Hunter, Crafter, MiniGrid). The tasks of one game can share a detector."""
    module, _, name = env_id.rpartition(":")
    name = name.partition("-")[0]
    if name.lower() in ("hunter", "crafter") and game_for(env_id) == Game():  # another game that has the same name
        return f"{module or 'other'}:{name}"
    return name


def file_name(env_id: str) -> str:
    return re.sub(r"[^\w.-]", "_", env_id)


def distinct_name(env_id: str) -> str:
    """`file_name` in ASCII, with a hash wherever two ids could share it."""
    if re.fullmatch(r"([\w.]+:)?[\w.-]+", env_id, re.ASCII):
        return file_name(env_id)
    plain = re.sub(r"[^\w.-]", "_", env_id, flags=re.ASCII)
    return f"{plain}-{hashlib.sha256(os.fsencode(env_id)).hexdigest()[:6]}"


def make_env(env_id: str) -> gym.Env:
    """A single env of any game that `make_envs` serves."""
    return game_for(env_id).make_env(env_id)


def make_envs(env_id: str, num_envs: int, workers: bool = False) -> VectorEnv:
    """A vector env with same-step autoreset. A frame that it has handed out is never written again.

    With `workers`, each of Crafter's envs gets a process of its own. That changes no frame.
    """
    if num_envs < 1:
        raise GameError(f"num_envs must be at least 1, not {num_envs}")
    game = game_for(env_id)
    make = game.make_workers if workers else game.make_envs
    if make is None:
        raise GameError(f"only Crafter has worker processes (--env-workers), not {env_id}")
    return make(env_id, num_envs)


def count_actions(env_id: str, *others: str) -> int:
    """How many actions a game has. Raises GameError unless it and the others start, draw and have that many."""
    counts = {}
    for name in dict.fromkeys((env_id, *others)):
        with contextlib.closing(make_env(name)) as env:
            if isinstance(env, PixelGame):
                env.try_out()
            counts[name] = int(env.action_space.n)  # type: ignore[attr-defined]
        if counts[name] != counts[env_id]:
            raise GameError(f"{name} has {counts[name]} actions, but an agent for {env_id} has {counts[env_id]}")
    return counts[env_id]


def true_kinds(env_id: str) -> tuple[tuple[str, ...], int] | None:
    """The names of the numbers in `info["grid"]` and a tile's side in pixels, or None for a game without a grid."""
    return game_for(env_id).true_kinds


def evaluation_ids(env_id: str, given: Sequence[str] = ()) -> tuple[str, ...]:
    """The ids given, as stored; without any, the training task and its game's test tasks."""
    return tuple(dict.fromkeys(map(canonical_id, given or [env_id, *game_for(env_id).test_tasks])))


def default_episodes(env_id: str) -> int:
    return game_for(env_id).episodes


# -------------------------------------------------------------------------------------------------------- 6. Evaluation

EVAL_SEED = 2**40  # above any seed that the scripts accept for training
EVAL_MAX_STEPS = 10_000  # so that a game without a time limit cannot hold up a run


def evaluate(
    policy: Policy,
    env_id: str,
    episodes: int | None = None,
    seed: int = EVAL_SEED,
    gif: str | Path | None = None,
    view: Callable[[np.ndarray], Info] | None = None,
    watch: Watcher | None = None,
) -> Info:
    """Play fixed episodes to their end: `return_mean`, `return_se`, `episodes` and, for Hunter, `clear_rate`.

    Each env plays exactly one episode; taking the first to finish would favour short ones. The policy is shown the
    frames of the envs still playing. `watch` is told of each of their steps, so a policy with memory can drop the
    rows that ended. `gif` and `view` are handed to a `Film`. Episodes that reach EVAL_MAX_STEPS are cut there, and
    counted in `cut_episodes`. Where a zombie stood in line beside a cow, `shot_rate` says how often it was shot.
    """
    if gif:
        film = Film(env_id, watch)
        score = evaluate(policy, env_id, episodes, seed, watch=film.watch)
        film.save(gif, view)
        return score

    game = game_for(env_id)
    episodes = game.episodes if episodes is None else episodes
    if episodes < 1:
        raise GameError(f"episodes must be at least 1, not {episodes}")
    returns, cleared = np.zeros(episodes), np.zeros(episodes, bool)
    cut, shots = 0, np.zeros(2, int)
    for first in range(0, episodes, game.batch):
        count = min(game.batch, episodes - first)
        these = slice(first, first + count)
        with contextlib.closing(game.make_evaluation_envs(env_id, count)) as envs:
            frames, _ = envs.reset(seed=seed + first)
            playing, actions = np.ones(count, bool), np.zeros(count, np.int64)
            for step in range(1, 1 + EVAL_MAX_STEPS):
                before = frames[playing]
                actions[playing] = policy(before)
                if game.shots:
                    shots += game.shots(before, actions[playing])
                frames, rewards, terminated, truncated, info = envs.step(actions)
                done = terminated | truncated
                returns[these] += playing * rewards
                if game.can_be_cleared and done.any():
                    cleared[these] |= playing & info["final_info"]["cleared"]
                if watch:
                    after = [info["final_obs"][i] if done[i] else frames[i] for i in np.flatnonzero(playing)]
                    watch(before, np.stack(after), done[playing] | (step == EVAL_MAX_STEPS))
                playing &= ~done
                if not playing.any():
                    break
        cut += int(playing.sum())
    score = {
        "return_mean": float(returns.mean()),
        "return_se": float(returns.std(ddof=1) / episodes**0.5) if episodes > 1 else None,
        "episodes": episodes,
        "clear_rate": float(cleared.mean()) if game.can_be_cleared else None,
    }
    if shots[1]:
        score["shot_rate"] = float(shots[0] / shots[1])
    if cut:
        warn(f"Evaluation cut {cut} episodes of {env_id} at {EVAL_MAX_STEPS:,} steps: later rewards are missing.")
        score["cut_episodes"] = cut
    return score


class _OneEpisode(gym.Wrapper):
    """Stands still once its episode is over, so that a slow game spends nothing while the others finish."""

    last: np.ndarray | None = None

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        return self.env.reset(seed=seed, options=options) if self.last is None else (self.last, {})

    def step(self, action: int) -> tuple[np.ndarray, Any, bool, bool, Info]:
        if self.last is not None:
            return self.last, 0.0, False, False, {}
        frame, reward, terminated, truncated, info = self.env.step(action)
        self.last = frame if terminated or truncated else None
        return frame, info.get("score", reward), terminated, truncated, {}


def _one_episode_each(env_id: str, count: int) -> VectorEnv:
    return _PixelVectorEnv(lambda: _OneEpisode(make_env(env_id)), count)


def random_policy(num_actions: int = NUM_ACTIONS, seed: int = 0) -> Policy:
    """A policy that picks every action equally often."""
    rng = np.random.default_rng(seed)
    return lambda frames: rng.integers(num_actions, size=len(frames))


def _random_reference(env_id: str, episodes: int) -> dict[str, float]:
    return {"random": evaluate(random_policy(count_actions(env_id)), env_id, episodes)["return_mean"]}


def reference_returns(env_id: str, episodes: int) -> dict[str, float]:
    """The mean returns that `evaluate` gives the game's reference policies."""
    if episodes < 1:
        raise GameError(f"episodes must be at least 1, not {episodes}")
    return game_for(env_id).references(env_id, episodes)


def number_style(values: Sequence[float], digits: int = 2) -> str:
    """A format with this many decimals or, where all of them would show as 0.00, with significant digits."""
    return ".2g" if 0 < max(map(abs, values)) < 0.005 else f".{digits}f"


def beside_references(scores: Info) -> str:
    """A table of scores (env id -> what `evaluate` returned) beside the reference policies' on the same seeds."""
    width = max(map(len, scores), default=0) + 2
    lines = [f"{'return':<{width}}{'agent':>16}{'cleared':>9}{'random':>9}{'blind':>9}{'scripted':>10}"]
    for env_id, score in scores.items():
        style = number_style([score["return_mean"]])
        means = [f"{mean:{number_style([mean])}}" for mean in reference_returns(env_id, score["episodes"]).values()]
        random, blind, scripted = [*means, "-", "-"][:3]
        agent = f"{score['return_mean']:{style}}"
        if score["return_se"] is not None:
            agent += f" +- {score['return_se']:{style}}"
        cleared = "-" if score["clear_rate"] is None else f"{score['clear_rate']:.0%}"
        lines.append(f"{env_id:<{width}}{agent:>16}{cleared:>9}{random:>9}{blind:>9}{scripted:>10}")
    return "\n".join(lines)


def record_random_play(env_id: str, episodes: int, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first `steps` frames of unseen episodes, the action before each, and whether the episode still runs.

    All three are indexed [step, episode]. Nothing comes before the first frame, so its action is 0.
    """
    frames = np.zeros((steps, episodes, *FRAME_SHAPE), np.uint8)
    actions, running = np.zeros((steps, episodes), np.int64), np.ones((steps, episodes), bool)
    policy = random_policy(count_actions(env_id))
    with contextlib.closing(game_for(env_id).make_evaluation_envs(env_id, episodes)) as envs:
        frames[0] = envs.reset(seed=EVAL_SEED)[0]
        for t in range(1, steps):
            actions[t] = policy(frames[t - 1])
            frames[t], _, terminated, truncated, _ = envs.step(actions[t])
            running[t] = running[t - 1] & ~terminated & ~truncated
    return frames, actions, running


# ----------------------------------------------------------------------------------------------------------- 7. Filming


class Film:
    """Its `watch` keeps the frames of the first few episodes of an evaluation, and tells another watcher too."""

    LONGEST = 500  # frames of one episode

    def __init__(self, env_id: str, other: Watcher | None = None) -> None:
        self.env_id, self.other = env_id, other
        self.episodes: list[list[np.ndarray]] = []
        self.rolling: list[list[np.ndarray]] = []  # those still being played, which are the first rows of each step

    def watch(self, before: np.ndarray, after: np.ndarray, done: np.ndarray) -> None:
        if not self.episodes:
            self.episodes = self.rolling = [[frame.copy()] for frame in before[: game_for(self.env_id).filmed]]
        for row, episode in enumerate(self.rolling):
            episode += [after[row].copy()] * (3 if done[row] else 1)  # the end lingers
            del episode[self.LONGEST :]
        self.rolling = [episode for row, episode in enumerate(self.rolling) if not done[row]]
        if self.other:
            self.other(before, after, done)

    def save(self, gif: str | Path, view: Callable[[np.ndarray], Info] | None = None) -> None:
        """`view` turns the frames into the arguments of `draw_view`, for a second file beside the first."""
        reel = [frame for episode in self.episodes for frame in episode]
        save_gif(reel, gif)
        if view:
            pictures = draw_view(self.env_id, np.stack(reel), **view(np.stack(reel)))
            save_gif(pictures, Path(gif).with_stem(f"{Path(gif).stem}-view"), scale=1)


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
    game = game_for(env_id)
    looks = game.attention(frames, attention)
    hues = [ImageColor.getrgb(f"hsv({360 * c // (len(names) - 1)},90%,100%)") for c in range(len(names) - 1)]
    colours = np.array([(0, 0, 0), *hues])
    legend = list(zip(names[1:], hues, strict=True)) if category is not None else []

    def enlarged(cells: np.ndarray) -> np.ndarray:  # (cells, channels) -> (64, 64, channels)
        across = math.isqrt(len(cells))
        places = np.minimum(np.arange(FRAME_SHAPE[0]) // (FRAME_SHAPE[0] // across), across - 1)
        return cells.reshape(across, across, -1)[places][:, places]

    pictures = []
    for t, frame in enumerate(frames):
        panels = {"frame": frame}
        if category is not None:
            panels["detected categories"] = 0.35 * frame + 0.65 * enlarged(colours[category[t]])
        for head, weights in enumerate(looks[t], 1):
            light = enlarged(weights) ** 0.5  # the root keeps an even spread visible
            panels[f"{game.whose_attention} attention, head {head}"] = (0.25 + 0.75 * light) * frame + 60 * light
        pictures.append(_lay_out(panels, legend))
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
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    images[0].save(path, format="GIF", save_all=True, append_images=images[1:], duration=200, loop=0)


# ------------------------------------------------------------------------------------------------- 8. Training episodes


class Episodes:
    """Plays the episodes of a training run and keeps their statistics, in memory that does not grow with the run."""

    CURVE_POINTS = 50
    PATIENCE = 20_000  # steps without any reward, after which it says so

    def __init__(
        self,
        env_id: str,
        num_envs: int,
        total_steps: int,
        seed: int,
        stats_file: Path | None = None,
        workers: bool = False,
    ) -> None:
        self.env_id, self.envs = env_id, make_envs(env_id, num_envs, workers)
        self.total_steps, self.seed, self.stats_file = total_steps, seed, stats_file
        self.achievements = Achievements(stats_file) if game_for(env_id).has_achievements else None
        self.window = max(1, min(1_000_000, total_steps // 10))  # the paper's final window is 1M of 25M steps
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
        self.running[:, 0] += _own_scores(rewards, info)
        self.running[:, 1] += 1
        for i in np.flatnonzero(terminated | truncated):
            total, length = self.running[i].tolist()
            self.running[i] = 0
            self.recent.append([total, length])
            self.bins[(min(self.steps, self.total_steps) - 1) * self.CURVE_POINTS // self.total_steps] += 1, total
            if self.achievements:
                in_window = self.steps > self.total_steps - self.window
                self.achievements.add(total, int(length), info["final_info"]["achievements"][i], in_window)
        return frames, rewards, terminated, truncated, info

    def scalars(self) -> dict[str, float]:
        """TensorBoard tags and values: means over the episodes that ended since the last call, and Crafter's rates."""
        if not self.recent:
            return {}
        total, length = np.mean(self.recent, 0).tolist()
        self.recent = []
        scalars = {"charts/episodic_return": total, "charts/episodic_length": length}
        return scalars | (self.achievements.scalars() if self.achievements else {})

    def summary(self) -> Info:
        """For result.json: `curve`, a list of [step, mean return], and for Crafter its scores."""
        ends = [(i + 1) * self.total_steps // self.CURVE_POINTS for i in range(self.CURVE_POINTS)]
        means = {end: total / n for end, (n, total) in zip(ends, self.bins.tolist(), strict=True) if n}
        summary: Info = {
            "curve": [[end, round(x, 4) if abs(x) >= 0.1 else float(f"{x:.4g}")] for end, x in means.items()]
        }
        if not self.rewarded:
            summary["never_rewarded"] = True
        if self.achievements:
            steps = dict(zip(Achievements.SPANS, (self.total_steps, self.window), strict=True))
            summary["crafter"] = {span: {"steps": steps[span], **x} for span, x in self.achievements.summary().items()}
        return summary

    def state_dict(self) -> Info:
        """Plain values only. Hunter's and Crafter's open episodes are among them; other games' cannot be saved."""
        state: Info = {name: getattr(self, name).tolist() for name in ("running", "bins", "totals")}
        state |= {"steps": self.steps, "rewarded": self.rewarded}
        if isinstance(self.envs, HunterVectorEnv):
            state |= self.envs.state_dict()
        elif game_for(self.env_id).replayable and self.under_way:
            state["progress"] = list(self.envs.get_attr("progress"))  # type: ignore[attr-defined]
        return state

    def load_state_dict(self, state: Info) -> None:
        self.steps = state["steps"]
        self.running[:], self.bins[:], self.totals[:] = state["running"], state["bins"], state["totals"]
        self.rewarded = state.get("rewarded", bool(self.bins[:, 1].any() or self.running[:, 0].any()))
        if isinstance(self.envs, HunterVectorEnv):
            self.envs.load_state_dict(state)
            self.under_way = self.steps > 0
        elif "progress" in state and self.steps:
            self.envs.set_attr("progress", state["progress"])  # type: ignore[attr-defined]
            self.under_way = True

    def close(self) -> None:
        self.envs.close()

    @property
    def totals(self) -> np.ndarray:
        """Those of `Achievements`: zeros in a game that has none."""
        return (self.achievements or Achievements(None)).totals

    @property
    def crafter(self) -> bool:
        return self.achievements is not None
