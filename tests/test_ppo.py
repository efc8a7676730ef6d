"""The PPO loop, against numbers worked out by hand. test_copies.py carries these to the other scripts."""

import math

import numpy as np
import pytest
import torch

import cnn_ppo
import ocarl_ppo
import rrl_ppo
import smorl_ppo
from helpers import checkpoint, curves, tiny


def test_gae_by_hand():
    rewards, values = torch.tensor([[1.0], [2], [3]]), torch.tensor([[4.0], [2], [6], [8]])
    done = torch.tensor([[False], [True], [False]])
    # deltas: 1 + 1 - 4, 2 - 2 (nothing follows an end), 3 + 4 - 6 (V of the state after the rollout)
    assert ocarl_ppo.estimate_advantages(rewards, values, done, 0.5, 0.5)[:, 0].tolist() == [-2, 0, 1]
    # With no end the second is 2 + 3 - 2 = 3, and each passes on a quarter.
    assert ocarl_ppo.estimate_advantages(rewards, values, done & False, 0.5, 0.5)[:, 0].tolist() == [-1.1875, 3.25, 1]


@pytest.mark.parametrize("seed", range(5))
def test_gae_is_its_defining_sum(seed):
    rng = np.random.default_rng(seed)
    r, v, done, (gamma, lam) = (
        rng.normal(size=(9, 3)),
        rng.normal(size=(10, 3)),
        rng.random((9, 3)) < 0.3,
        rng.random(2),
    )
    expected = np.zeros((9, 3))
    for t, n in np.ndindex(9, 3):
        for u in range(t, 9):
            expected[t, n] += (gamma * lam) ** (u - t) * (
                r[u, n] + (0 if done[u, n] else gamma * v[u + 1, n]) - v[u, n]
            )
            if done[u, n]:
                break
    assert ocarl_ppo.estimate_advantages(*map(torch.tensor, (r, v, done)), gamma, lam).numpy() == pytest.approx(
        expected
    )


def test_the_ppo_loss_by_hand():
    logits = torch.tensor([[0.75, 0.25]] * 4).log().requires_grad_()
    action, old = torch.tensor([0, 0, 1, 1]), torch.full((4,), math.log(0.5))  # ratios 1.5, 1.5, 0.5, 0.5
    advantage, value, target = torch.tensor([2.0, -2, 1, -1]), torch.zeros(4), torch.tensor([1.0, 1, 1, 3])
    loss, terms = ocarl_ppo.ppo_loss(ocarl_ppo.Args(), logits, value, action, old, advantage, target)
    policy, entropy = -(1.2 * 2 - 1.5 * 2 + 0.5 - 0.8) / 4, 0.562335
    expected = {"policy_loss": policy, "value_loss": 3, "entropy": entropy, "clipfrac": 1}
    expected |= {"old_approx_kl": 0.143841, "approx_kl": 0.143841}
    assert {name: x.item() for name, x in terms.items()} == pytest.approx(expected, abs=1e-5)
    assert loss.item() == pytest.approx(policy + 0.5 * 3 - 0.01 * entropy, abs=1e-5)
    assert torch.autograd.grad(terms["policy_loss"], logits)[0].any(1).tolist() == [False, True, True, False]


def test_actions_are_sampled_with_the_policys_probabilities():
    torch.manual_seed(0)
    actions = ocarl_ppo.sample_actions(torch.tensor([0.7, 0.2, 0.1]).log().expand(20_000, 3) + 5)
    assert (actions.bincount() / 20_000).tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.01)


@pytest.mark.parametrize(("env_id", "last_reward"), [("Counter-v0", 1), ("Counter-Timed-v0", 1 + 0.5 * 13)])
def test_a_time_limit_and_the_end_of_a_rollout_bootstrap_from_the_right_state(env_id, last_reward, monkeypatch):
    forward, estimate, calls = cnn_ppo.Agent.forward, cnn_ppo.estimate_advantages, []

    def value_is_ten_plus_the_step(self, frames):
        logits, value, auxiliary = forward(self, frames)
        return logits, 0 * value + 10 + (frames[:, 0, 0, 0] - 50), auxiliary

    monkeypatch.setattr(cnn_ppo.Agent, "forward", value_is_ten_plus_the_step)
    monkeypatch.setattr(cnn_ppo, "estimate_advantages", lambda *x: calls.append(x) or estimate(*x))
    tiny(cnn_ppo, f"--env-id toy_games:{env_id} --gamma 0.5 --num-steps 4 --total-timesteps 8")
    rewards, values, done = (x[:, 0].tolist() for x in calls[0][:3])
    assert (rewards, values, done) == ([1, 1, last_reward, 1], [10, 11, 12, 10, 11], [False, False, True, False])


@pytest.mark.slow
def test_annealing_starts_at_half_way_and_the_first_update_is_on_policy():
    tiny(ocarl_ppo, "--total-timesteps 256 --learning-rate 0.004 --update-epochs 1 --num-minibatches 1")
    rates = [rate for _, rate in curves()["charts/learning_rate"]]
    assert rates == pytest.approx([0.004] * 5 + [0.003, 0.002, 0.001])
    assert checkpoint()["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.001)
    assert max(abs(kl) for _, kl in curves()["losses/old_approx_kl"]) < 1e-5


@pytest.mark.slow
def test_ocarl_learns_to_aim_from_pixels():
    flags = "--preset quick --optimizer soap --env-id Hunter-Z4C0-v0 --total-timesteps 92160"
    flags += " --eval-every 1e6 --eval-env-ids Hunter-Z4C0-v0"
    score = ocarl_ppo.train(ocarl_ppo.parse_args(flags.split()))["eval"]["Hunter-Z4C0-v0"]
    assert score["return_mean"] > 5  # random play scores 1.3, and shooting without looking 4.0


@pytest.mark.slow
@pytest.mark.parametrize("script", [rrl_ppo, cnn_ppo])
def test_the_pixel_baselines_learn_to_read_a_signal(script):
    flags = "--env-id toy_games:Signal-v0 --num-envs 8 --total-timesteps 8192 --learning-rate 1e-3 --eval-episodes 100"
    assert tiny(script, flags)["eval"]["toy_games:Signal-v0"]["return_mean"] > 0.9


@pytest.mark.slow
def test_smorl_learns_to_aim_from_objects():
    flags = "--preset quick --env-id Hunter-Z4C0-v0 --total-timesteps 133120 --eval-every 1e6"
    flags += " --learning-rate 2e-3 --ent-coef 0.02 --gamma 0.98 --gae-lambda 0.85"  # for a sixth of the preset's steps
    score = smorl_ppo.train(smorl_ppo.parse_args(f"{flags} --eval-env-ids Hunter-Z4C0-v0".split()))["eval"]
    assert score["Hunter-Z4C0-v0"]["return_mean"] > 4.5  # shooting without looking scores 4.0
