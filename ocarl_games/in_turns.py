"""Vector envs whose members take turns in this process."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from hunter_env import Info


def spread(seed: int, count: int) -> list[Any]:
    """One seed per env. Gymnasium's own seed + i would let the runs with seeds 1 and 2 share all envs but one."""
    return np.random.SeedSequence(seed).generate_state(count, np.uint64).tolist()


class InTurns(SyncVectorEnv):
    """`make` takes a seed. `info["score"]` has each env's reward as the game paid it, beneath any wrappers."""

    def __init__(self, make: Callable[[int], gym.Env], num_envs: int, seed: int) -> None:
        super().__init__([partial(make, x) for x in spread(seed, num_envs)], autoreset_mode=AutoresetMode.SAME_STEP)

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        return super().reset(seed=spread(seed, self.num_envs) if isinstance(seed, int) else seed, options=options)

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        frames, rewards, terminated, truncated, info = super().step(actions)
        score = rewards
        for part in (info, info.get("final_info", {})):
            if "score" in part:
                score = np.where(part["_score"], part["score"], score)
        return frames, rewards, terminated, truncated, info | {"score": score, "_score": np.ones(self.num_envs, bool)}

    def state_dict(self) -> Info:
        return {}  # an unknown game cannot be saved in mid-episode

    def load_state_dict(self, state: Info) -> bool:
        return False


class OneEpisode(gym.Wrapper):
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
