"""MuJoCo tasks with the habits of real ones, reached as `odd_robots:Id` with `--objects block`."""

import gymnasium as gym
import mujoco
import numpy as np

SCENE = """<mujoco><option timestep="0.01" gravity="0 0 0"/><worldbody><light pos="0 0 1"/><site name="goal"/>
<body pos="0.3 0 0"><joint type="slide"/><geom size="0.02"/></body>
<body name="block"><joint type="slide" axis="0 1 0"/><geom size="0.06" rgba="{} {} {} 1"/></body>
</worldbody></mujoco>"""


class Rebuilt(gym.Env):
    """Each reset compiles a ball of a new colour, which drifts 1 cm in each of four steps. Every step costs 1."""

    action_space = observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self):
        self.reset()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.model = mujoco.MjModel.from_xml_string(SCENE.format(*self.np_random.permutation([1, 0, 0])))
        self.data, self.age = mujoco.MjData(self.model), 0
        self.data.qvel[1] = 1
        mujoco.mj_forward(self.model, self.data)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        mujoco.mj_step(self.model, self.data)
        mujoco.mj_forward(self.model, self.data)
        return np.zeros(1, np.float32), -1.0, False, self.age == 4, {"is_success": self.age == 4}


class Marked(Rebuilt):
    """Only a marker shows its goal."""

    def reset(self, *, seed=None, options=None):
        outcome = super().reset(seed=seed)
        self.model.site_pos[0, 0] = self.np_random.random()
        return outcome


gym.register("Rebuilt-v0", Rebuilt)
gym.register("Marked-v0", Marked)
