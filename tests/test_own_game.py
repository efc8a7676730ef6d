"""Any Gymnasium game with discrete actions."""

import re
import shlex

import numpy as np
import pytest

import cnn_ppo
import ocarl_ppo
import smorl_ppo
import space_pretrain
from helpers import TINY, refusal, tiny
from hunter_env import make_envs

MINIGRID = "minigrid:MiniGrid-Empty-Random-5x5-v0"


@pytest.mark.parametrize(
    ("variant", "base"), [("", 50), ("-Wide", 50), ("-Offset", 50), ("-Vector", 100), ("-Dict", 100)]
)
def test_an_rgb_observation_is_used_and_anything_else_is_rendered(variant, base):
    envs = make_envs(f"toy_games:Counter{variant}-v0", 2)
    frames = [envs.reset(seed=0)[0]]
    for _ in range(3):
        seen, rewards, terminated, _, info = envs.step(np.array([0, 1]))
        frames.append(seen)
    assert all(x.shape == (2, 64, 64, 3) and x.dtype == np.uint8 for x in frames)
    assert [np.unique(x).tolist() for x in frames] == [[base], [base + 1], [base + 2], [base]]
    assert terminated.all() and (info["final_obs"][0] == base + 3).all()  # although the game reuses its buffer
    assert rewards.dtype == np.float64


def test_neighbouring_seeds_share_no_env():
    one, two = (make_envs("toy_games:Signal-v0", 8) for _ in range(2))
    one.reset(seed=1), two.reset(seed=2)
    assert len({*one.np_random_seed, *two.np_random_seed}) == 16


@pytest.mark.parametrize(
    ("env_id", "cause"),
    [
        ("toy_games:Continuous-v0", "continuous actions"),
        ("toy_games:Blank-v0", "draws nothing"),
        ("toy_games:Blank-Render-v0", "draws nothing"),
        ("no_such_package:Game-v0", "not installed.*no_such_package"),
        ("toy_games:Missing-v0", "Missing.*module:Id"),
        ("a:b:c", "module:Id"),
        ("crafter-v0", "Crafter-v0"),
    ],
)
@pytest.mark.parametrize("script", [ocarl_ppo, cnn_ppo, space_pretrain])
def test_a_game_that_cannot_be_played_is_named_with_the_cause(script, env_id, cause, tmp_path):
    assert re.search(cause, refusal(script, f"--env-id {env_id}"))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_in_the_missing_detector_message_leads_to_a_trained_agent():
    command, flag = re.findall("`(.*?)`", refusal(ocarl_ppo, f"{TINY} --env-id {MINIGRID}"))
    python, script, *flags = shlex.split(command)
    assert (python, script) == ("python", "space_pretrain.py")
    space_pretrain.main([*flags, "--num-frames", "300", "--train-steps", "300"])
    for script in (ocarl_ppo, smorl_ppo):
        scores = tiny(script, f"--env-id {MINIGRID} {flag} --run-dir {script.SCRIPT}")["eval"]
        assert list(scores) == [MINIGRID] and scores[MINIGRID]["episodes"] == 2
