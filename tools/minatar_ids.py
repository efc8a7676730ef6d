"""Registers MinAtar's ids: `PYTHONPATH=tools`, then `--env-id minatar_ids:MinAtar/Breakout-v1`."""

import gymnasium as gym
import minatar.gym

if "MinAtar/Breakout-v1" not in gym.registry:
    minatar.gym.register_envs()
