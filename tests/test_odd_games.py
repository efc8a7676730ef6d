"""Games that bend Gymnasium's conventions train rightly, or are refused with the cause."""

import re
import signal
from pathlib import Path

import numpy as np
import pytest

import cnn_ppo
import hunter_env
import ocarl_ppo
import odd_games
import smorl_ppo
from helpers import ROOT, SHIPPED, TINY, curves, refusal, start, tiny, wait_until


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


@pytest.mark.parametrize(("name", "words"), [("Stack", "only the newest"), ("DrawnStack", "its rendering")])
def test_of_a_stack_the_agent_sees_the_newest_frame_and_is_told_so(name, words, capsys):
    stacked, plain = (hunter_env.make_env(f"odd_games:{x}-v1") for x in (name, "Lamp"))
    stacked.reset(), plain.reset()
    assert np.array_equal(stacked.step(0)[0], plain.step(0)[0]) and words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *((name, "old Gym API") for name in ("OldStep", "OldReset", "BareReset")),
        *((name, "paid the reward") for name in ("NanPay", "InfinitePay", "TwoPays")),
    ],
)
def test_it_is_refused_with_the_cause_before_anything_is_written(name, cause):
    assert cause in refusal(cnn_ppo, f"{TINY} --env-id odd_games:{name}-v1") and not Path("run").exists()


def test_the_games_own_error_keeps_its_traceback():
    with pytest.raises(BrokenPipeError) as raised:
        cnn_ppo.main(f"{TINY} --env-id odd_games:Broken-v1".split())
    assert raised.traceback[-1].path.name == "odd_games.py"


@pytest.mark.parametrize(("name", "warned"), [("Codes", True), ("Lamp", False)])
def test_codes_that_pass_for_a_picture_are_pointed_out(name, warned, capsys):
    hunter_env.count_actions(f"odd_games:{name}-v1")
    assert bool(re.search("nearly black.*RGBImgObsWrapper", capsys.readouterr().err)) == warned


def test_episodes_that_evaluation_cuts_are_counted(monkeypatch, capsys):
    assert "cut_episodes" not in train_on("Long", "--run-dir whole")[1]
    monkeypatch.setattr(hunter_env, "EVAL_MAX_STEPS", 20)
    _, score = train_on("Long")
    assert (score["return_mean"], score["cut_episodes"]) == (60, 2) and "cut 2 episodes" in capsys.readouterr().err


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
def test_a_second_ctrl_c_ends_a_game_that_hangs():
    process = start(cnn_ppo, f"{TINY} --env-id odd_games:Stuck-v1")
    try:
        wait_until(Path("stuck").exists)
        process.send_signal(signal.SIGINT)
        assert any("Ctrl-C again" in line for line in process.stdout)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == -signal.SIGINT
    finally:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_minatar_needs_only_its_ids(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    env_id = "minatar_ids:MinAtar/Breakout-v1"
    env = hunter_env.make_env(env_id)
    env.reset(seed=2**63)
    frame = env.step(0)[0]
    assert len(np.unique(frame.reshape(-1, 3), axis=0)) > 3 and frame.max() > 128
    assert tiny(cnn_ppo, f"--env-id {env_id}")["eval"][env_id]["episodes"] == 2
