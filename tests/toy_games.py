"""Small games with known answers, reached as `toy_games:Id`."""

import gymnasium as gym
import numpy as np


class Counter(gym.Env):
    """Pays 1 a step and lasts three. The frame shows 50 + the step, in one buffer that is written over and over."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012

    def __init__(self, render_mode=None, observation_space=None, action_space=None, truncate=False, draws=True):
        self.render_mode, self.truncate, self.draws = render_mode, truncate, draws
        self.observation_space = observation_space or gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self.action_space = action_space or gym.spaces.Discrete(2)
        self.buffer = np.zeros(self.observation_space.shape or 1, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.buffer[:] = 0, 50
        return self.buffer, {"varies": 0}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t += 1
        self.buffer[:] = 50 + self.t
        over = self.t == 3
        return self.buffer, 1, over and not self.truncate, over and self.truncate, {"varies": [0.9, "text"][self.t % 2]}

    def render(self):
        return np.full((30, 50, 3), 100 + self.t, np.uint8) if self.draws else None


class Blank(Counter):
    metadata = {"render_modes": []}  # noqa: RUF012


class Lottery(Counter):
    """Pays 1 a step, and lasts 1 step or 21 with equal chance."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[0] = 255
        self.length = self.np_random.choice([1, 21])
        return self.buffer, {}

    def step(self, action):
        self.t += 1
        return self.buffer, 1, self.t == self.length, False, {}


class Endless(Counter):
    def step(self, action):
        self.buffer[0] = 255
        return self.buffer, 1, False, False, {}


class Signal(Counter):
    """One step: a red or a blue square somewhere, and a reward for naming its colour."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, (row, column) = self.np_random.integers(2), 8 * self.np_random.integers(8, size=2)
        self.buffer[:] = 0
        self.buffer[row : row + 8, column : column + 8, 2 * self.answer] = 255
        return self.buffer, {}

    def step(self, action):
        return self.buffer, float(action == self.answer), True, False, {}


vector = gym.spaces.Box(0, 9, (4,), np.float32)
gym.register("Counter-v0", Counter)
gym.register("Counter-Timed-v0", Counter, kwargs={"truncate": True})
gym.register("Counter-Wide-v0", Counter, kwargs={"observation_space": gym.spaces.Box(0, 255, (21, 160, 3), np.uint8)})
gym.register("Counter-Vector-v0", Counter, kwargs={"observation_space": vector})
gym.register("Counter-Dict-v0", Counter, kwargs={"observation_space": gym.spaces.Dict({"x": vector})})
gym.register("Counter-Offset-v0", Counter, kwargs={"action_space": gym.spaces.Discrete(2, start=5)})
gym.register("Continuous-v0", Counter, kwargs={"action_space": vector})
gym.register("Blank-v0", Blank, kwargs={"observation_space": vector})
gym.register("Blank-Render-v0", Counter, kwargs={"observation_space": vector, "draws": False})
gym.register("Lottery-v0", Lottery)
gym.register("Endless-v0", Endless)
gym.register("Signal-v0", Signal)
