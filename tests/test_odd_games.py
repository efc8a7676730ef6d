"""Games that bend Gymnasium's conventions train rightly, or are refused with the cause."""

import contextlib
import functools
import os
import random
import subprocess
import sys
import traceback
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import cnn_ppo
import hunter_env
import ocarl_ppo
import odd_games
import smorl_ppo
from helpers import ROOT, SHIPPED, TINY, curves, refusal, tiny


def train_on(name, flags=""):
    outcome = tiny(cnn_ppo, f"--env-id odd_games:{name}-v1 {flags}")
    return outcome, outcome["eval"][f"odd_games:{name}-v1"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["NarrowSeed", "OneLibrary", "ArrayPay", "Painted", "Stack", "DrawnStack"])
def test_it_trains_and_its_return_is_right(name):
    outcome, score = train_on(name, "--eval-every 32 --seed 2147483647")
    assert score["return_mean"] == 12 and {x for _, x in outcome["curve"]} == {12}


def test_a_shared_library_is_shut_once_the_last_env_is_closed():
    first, second = (hunter_env.make_envs("odd_games:OneLibrary-v1", 2) for _ in range(2))
    first.close()
    assert second.reset(seed=0)[0].any()
    second.close()
    assert odd_games.OneLibrary.users == 0


def test_a_rendering_of_floats_is_scaled_to_bytes():
    assert np.unique(hunter_env.make_env("odd_games:Painted-v1").reset()[0]).tolist() == [51]


@pytest.mark.parametrize("name", ["Stack", "DrawnStack", *odd_games.VIEWS])
def test_the_agent_sees_the_newest_picture_that_the_game_observes_and_not_its_rendering(name):
    odd, plain = (hunter_env.make_env(f"odd_games:{x}-v1") for x in (name, "Lamp"))
    odd.reset(), plain.reset()
    assert np.array_equal(odd.step(0)[0], plain.step(0)[0])


def test_an_evaluation_owes_nothing_to_earlier_ones():
    with contextlib.closing(hunter_env.make_envs("odd_games:Lives-v1", 1)):  # as in training
        scores = [hunter_env.evaluate(hunter_env.random_policy(2), "odd_games:Lives-v1", 3) for _ in range(2)]
    assert scores[0]["return_mean"] == scores[1]["return_mean"] == 4


def test_a_game_that_rolls_the_global_dice_has_one_result_for_each_seed():
    first, again, other = (
        train_on("GlobalDice", f"--run-dir {folder} {flags}")[0]
        for folder, flags in enumerate(["", "--eval-every 32", "--seed 2"])
    )
    assert all(first[key] == again[key] != other[key] for key in ("curve", "eval"))
    before = np.random.get_state()[1].tolist(), random.getstate()
    hunter_env.reference_returns("odd_games:GlobalDice-v1", 2)
    assert (np.random.get_state()[1].tolist(), random.getstate()) == before


@pytest.mark.slow
def test_a_mujoco_game_draws_the_same_once_another_has_drawn(monkeypatch):
    hunter_env.load_games("robot").import_mujoco()

    def make(task, **options):
        env = gym.make(task, width=64, height=64, **options)
        return gym.wrappers.TransformAction(env, lambda _: env.action_space.high, gym.spaces.Discrete(2))

    for task in ("Hopper-v5", "Reacher-v5"):
        creator = functools.partial(make, task)
        creator.metadata = {"render_modes": ["rgb_array"]}
        monkeypatch.setitem(gym.registry, f"Two{task}", gym.envs.registration.EnvSpec(f"Two{task}", creator))
    with contextlib.closing(hunter_env.make_env("TwoHopper-v5")) as hopper:
        before = hopper.reset(seed=1)[0]
        with contextlib.closing(hunter_env.make_env("TwoReacher-v5")) as reacher:
            reacher.reset(seed=1)
            assert np.array_equal(hopper.reset(seed=1)[0], before) and before.std() > 5


@pytest.mark.slow
def test_pygame_does_not_swallow_sigterm():
    code = "import hunter_env, os, pygame; hunter_env.count_actions('CartPole-v1')"
    code += "; pygame.init(); os.kill(os.getpid(), 15)"
    environment = {name: x for name, x in os.environ.items() if "SDL" not in name} | {"SDL_VIDEODRIVER": "dummy"}
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment).returncode == -15


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *((name, "old Gym API") for name in ("OldStep", "OldReset", "BareReset")),
        *((name, "paid the reward") for name in ("NanPay", "InfinitePay", "TwoPays")),
        ("Black", "one flat colour"),
        ("Codes", "RGBImgObsWrapper"),
        ("TwoEyes", "several pictures"),
    ],
)
def test_it_is_refused_with_the_cause_before_anything_is_written(name, cause):
    assert cause in refusal(cnn_ppo, f"{TINY} --env-id odd_games:{name}-v1") and not Path("run").exists()


def test_the_games_own_error_keeps_its_traceback():
    with pytest.raises(RuntimeError) as raised:
        cnn_ppo.main(f"{TINY} --env-id odd_games:Broken-v1".split())
    assert traceback.extract_tb(raised.value.__cause__.__traceback__)[-1].filename == odd_games.__file__


def test_a_long_episode_is_played_to_its_end_or_gets_no_score():
    assert "--eval-max-steps" in refusal(cnn_ppo, f"{TINY} --env-id odd_games:Long-v1 --eval-max-steps 49")
    assert not Path("run/result.json").exists()
    assert train_on("Long", "--eval-max-steps 50")[1]["return_mean"] == 150


def test_tiny_returns_keep_their_digits(capsys):
    outcome, _ = train_on("TinyPay")
    assert {x for _, x in outcome["curve"]} == {5e-6} and "5e-06" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "warned"), [("NoPay", True), ("Lamp", False)])
def test_a_run_that_never_sees_a_reward_says_so(name, warned, capsys):
    outcome, _ = train_on(name)
    assert outcome.get("never_rewarded", False) == warned == ("no reward" in capsys.readouterr().err)


def test_the_agent_learns_from_clipped_rewards_and_the_games_own_score_is_reported(monkeypatch):
    estimate, learned_from = cnn_ppo.estimate_advantages, []
    monkeypatch.setattr(cnn_ppo, "estimate_advantages", lambda *x: learned_from.append(x[0].max()) or estimate(*x))
    outcome, score = train_on("Clipped")
    assert learned_from == [1, 1] and score["return_mean"] == 12
    assert {x for _, x in outcome["curve"]} == {x for _, x in curves()["charts/episodic_return"]} == {12}


@pytest.mark.parametrize("name", ["Hunter", "Crafter"])
def test_another_game_with_one_of_our_names_is_not_ours(name):
    env_id = f"odd_games:{name}-v1"
    assert "no detector ships" in refusal(ocarl_ppo, f"--env-id {env_id}")
    assert hunter_env.game_of(env_id) != name  # which is what the report's sections go by


@pytest.mark.parametrize("script", [ocarl_ppo, smorl_ppo])
def test_the_user_may_insist_on_another_games_detector(script):
    flags = f"--env-id odd_games:Lamp-v1 --detector {SHIPPED / 'hunter.pt'}"
    assert "--trust-detector" in refusal(script, f"{TINY} {flags}")
    trained = tiny(script, f"{flags} --trust-detector")
    assert script.train(script.parse_args("--eval-only --run-dir run".split()))["eval"] == trained["eval"]


@pytest.mark.slow
def test_minatar_needs_only_its_ids(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    env_id = "minatar_ids:MinAtar/Breakout-v1"
    env = hunter_env.make_env(env_id)
    env.reset(seed=2**63)
    frame = env.step(0)[0]
    assert len(np.unique(frame.reshape(-1, 3), axis=0)) > 3 and frame.max() > 128
    assert tiny(cnn_ppo, f"--env-id {env_id}")["eval"][env_id]["episodes"] == 2
