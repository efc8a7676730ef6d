"""Crafter (Hafner 2022) behind Gymnasium's interface, and the statistics that its protocol asks for."""

import functools
import importlib
import itertools
import json
import pickle
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import hunter_env
from hunter_env import FRAME_SHAPE, Info
from ocarl_games import in_turns
from ocarl_games.in_turns import InTurns, OneEpisode

try:
    importlib.import_module("opensimplex")  # Crafter's noise, which numba compiles
except RuntimeError:  # there is no folder in which numba may keep the machine code
    SPARE_CACHE = tempfile.TemporaryDirectory()
    importlib.import_module("numba").config.CACHE_DIR = SPARE_CACHE.name

import crafter

CRAFTER_KINDS = ("void", *crafter.constants.materials, "player", "cow", "zombie", "skeleton", "arrow", "plant")
ACHIEVEMENTS = tuple(crafter.constants.achievements)
FAST_FILE = Path(__file__).with_name("crafter_fast.py")


def window(world: np.ndarray, position: np.ndarray) -> np.ndarray:
    """The (9, 7) part of a map, indexed [x, y], that is on screen. Beyond the map's edge it is 0, "void"."""
    (x, y), padded = position, np.zeros((world.shape[0] + 8, world.shape[1] + 6), np.uint8)
    padded[4:-4, 3:-3] = world
    return padded[x : x + 9, y : y + 7]


class PlainGame(crafter.Env):
    """The package's game, made repeatable."""

    def __init__(self) -> None:
        super().__init__(seed=0)

    def _balance_chunk(self, chunk: Any, objs: Any) -> None:
        # Crafter draws the creature to despawn from a set, whose order follows memory addresses.
        super()._balance_chunk(chunk, sorted(objs, key=lambda creature: tuple(creature.pos)))


@functools.cache
def game_class() -> Any:
    """crafter_fast.py's game where it can be had, and else the package's. They give the same frames."""
    try:
        from ocarl_games.crafter_fast import Game, forget_machine_code
    except ImportError as error:
        hunter_env.warn(f"Crafter runs several times slower without numba and crafter 1.8.3: {error}.")
        return PlainGame
    try:
        warm_up(Game())
    except (EOFError, pickle.UnpicklingError):  # a full disk or a kill has cut numba's cache short
        forget_machine_code()
    return Game


def warm_up(game: Any) -> None:
    """Load or compile all of the fast game's functions."""
    game.reset()
    game.step(0)


class CrafterEnv(gym.Env):
    """The `crafter` package behind Gymnasium's interface. `info["grid"]` holds the 7x9 tiles on screen."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.game, self.render_mode = game_class()(), render_mode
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
        return {"grid": window(semantic, self.game._player.pos).T.copy()}


class CrafterEnvs(InTurns):
    """A checkpoint holds each open episode's seed and actions, from which a resumed run plays it again."""

    def __init__(self, _env_id: str, num_envs: int, seed: int) -> None:
        super().__init__(lambda _: CrafterEnv(), num_envs, seed)

    def state_dict(self) -> Info:
        return {"progress": list(self.get_attr("progress"))}

    def load_state_dict(self, state: Info) -> bool:
        if "progress" in state:
            self.set_attr("progress", state["progress"])
        return "progress" in state


def crafter_score(success_rates: Sequence[float]) -> float:
    """Crafter's score: the geometric mean of 1 + each success rate in percent, less 1."""
    return float(np.expm1(np.log1p(success_rates).mean()))


class CrafterEpisodes(hunter_env.Episodes):
    """Also keeps the achievements of the whole run and of its final window, and writes Crafter's stats.jsonl."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        window = max(1, min(1_000_000, self.total_steps // 10))  # the paper's is 1M of 25M steps
        self.spans = {"all": self.total_steps, "final_window": window}
        self.totals = np.zeros((len(self.spans), 2 + len(ACHIEVEMENTS)))  # episodes, return, then successes
        self.has_written = False

    def end_episode(self, env: int, info: Info) -> None:
        total, length = self.running[env].tolist()
        counts = info["final_info"]["achievements"][env]
        self.write_stats(total, int(length), counts)
        for totals, steps in zip(self.totals, self.spans.values(), strict=True):
            if self.steps > self.total_steps - steps:
                totals += [1, total, *(counts > 0)]
        super().end_episode(env, info)

    def write_stats(self, total: float, length: int, counts: np.ndarray) -> None:
        named = {f"achievement_{name}": count for name, count in zip(ACHIEVEMENTS, counts.tolist(), strict=True)}
        with (self.folder / "stats.jsonl").open("a+b") as file:
            if not self.has_written:  # forget the episodes after the checkpoint, which are played again
                file.seek(0)
                file.truncate(sum(map(len, itertools.islice(file, int(self.totals[0, 0])))))
            file.write(json.dumps({"length": length, "reward": round(total, 1), **named}).encode() + b"\n")
        self.has_written = True

    def scores(self) -> Info:
        scores = {}
        for (span, steps), (episodes, total, *successes) in zip(self.spans.items(), self.totals.tolist(), strict=True):
            rates = [100 * count / episodes for count in successes] if episodes else []
            scores[span] = {
                "steps": steps,
                "episodes": int(episodes),
                "return_mean": total / episodes if episodes else None,
                "score": crafter_score(rates) if episodes else None,
                "success_rates": dict(zip(ACHIEVEMENTS, rates, strict=False)),
            }
        return scores

    def scalars(self) -> dict[str, float]:
        scalars = super().scalars()
        for span, found in self.scores().items():
            if scalars and found["episodes"]:
                rates = {"score": found["score"], **found["success_rates"]}
                scalars |= {f"crafter_{span}/{name}": rate for name, rate in rates.items()}
        return scalars

    def summary(self) -> Info:
        return super().summary() | {"crafter": self.scores()}

    def state_dict(self) -> Info:
        return super().state_dict() | {"totals": self.totals.tolist()}

    def load_state_dict(self, state: Info) -> None:
        super().load_state_dict(state)
        self.totals[:] = state["totals"]


GAME = hunter_env.Game(
    make_env=lambda _: CrafterEnv(),
    make_envs=CrafterEnvs,
    make_evaluation_envs=lambda _, count, seed: InTurns(lambda _: OneEpisode(CrafterEnv()), count, seed),
    code=lambda _: hunter_env.code_id(hunter_env.__file__, in_turns.__file__, __file__, FAST_FILE),
    count_actions=lambda _: len(crafter.constants.actions),
    training=CrafterEpisodes,
    kinds=CRAFTER_KINDS,
    tile=7,
    players_pixel=lambda _: (24, 31),  # the camera follows the player
)
