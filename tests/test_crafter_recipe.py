"""The parts that --preset crafter adds to the four agents."""

import numpy as np
import pytest
import torch

import cnn_ppo
import hunter_env
import ocarl_ppo
from helpers import TINY, agent_of, checkpoint, crash, every_ppo_script, same, tiny


@every_ppo_script
def test_its_parts_are_off_in_the_other_presets(script):
    for preset, on in (("paper", False), ("quick", False), ("crafter", True)):
        args = script.parse_args(["--preset", preset])
        assert args.layer_norm == bool(args.head_width) == args.norm_value == on


def test_the_value_scale_by_hand():
    scale, output = ocarl_ppo.ValueScale(True), torch.tensor([0.0, 1])
    assert scale(output).tolist() == [0, 1]
    assert scale.follow(torch.tensor([1.0, 5])).tolist() == pytest.approx([-1, 1], abs=1e-4)
    assert scale(output).tolist() == pytest.approx([3, 5], abs=1e-4)
    scale.follow(torch.tensor([10.0, 10]))
    assert scale(output)[0].item() == pytest.approx((0.99 * 3 + 10) / 1.99, abs=1e-4)

    constant = ocarl_ppo.ValueScale(True)
    constant.follow(torch.tensor([2.0, 2]))
    assert constant(output).tolist() == pytest.approx([2, 2.1], abs=1e-4)


def test_a_normalised_critic_learns_the_true_values():
    flags = "--env-id toy_games:Counter-v0 --gamma 0.5 --gae-lambda 1 --num-steps 15 --total-timesteps 30"
    tiny(cnn_ppo, f"{flags} --norm-value")
    agent = cnn_ppo.load_agent("run")
    mean, spread = (x.item() for x in agent.value_scale.mean_and_spread())
    returns = [1.75, 1.5, 1]
    assert (mean, spread) == pytest.approx((np.mean(returns), np.std(returns)), abs=1e-3)
    inputs = cnn_ppo.perceive(agent, np.zeros((1, 64, 64, 3), np.uint8))
    assert cnn_ppo.predict(agent, inputs)[1].item() == pytest.approx(mean + spread * agent(*inputs)[1].item())


def test_each_cell_of_the_tiles_encoder_starts_from_one_tile():
    images = torch.zeros(2, 3, 64, 64)
    images[1, :, 21:28, 28:35] = 1
    encoder = ocarl_ppo.make_encoder("tiles")
    before, after = encoder[1](images)
    assert encoder(images).shape == (2, 32, 9, 9) and (before != after).any(0).nonzero().tolist() == [[3, 4]]


@pytest.mark.slow
def test_the_labels_and_the_view_lie_on_crafters_tiles():
    agent = agent_of(ocarl_ppo, "--preset crafter")
    frames, info = hunter_env.make_envs("Crafter-v0", 8).reset(seed=0)
    view = agent.view(frames)
    found = view["category"].reshape(8, 9, 9)[:, :7] > 0
    assert (found == (info["grid"] != hunter_env.game_for("Crafter-v0").kinds.index("grass"))).mean() > 0.95
    assert np.array(hunter_env.game_for("Crafter-v0").players_pixel(frames[0])).tolist() == [3 * 7 + 3, 4 * 7 + 3]
    assert len(hunter_env.draw_view("Crafter-v0", frames, **view)) == 8


@pytest.mark.slow
@every_ppo_script
def test_a_run_with_all_its_parts_resumes_exactly(script, monkeypatch):
    flags = "--preset crafter --env-id Hunter-Z4C4-v0 --save-every 32"
    tiny(script, f"{flags} --run-dir whole")
    crash(script, f"{TINY} {flags}", 32, monkeypatch)
    tiny(script, flags)
    weights = checkpoint()["agent"]
    assert same(weights, checkpoint("whole")["agent"]) and weights["value_scale.moments"][0] > 0.01
    assert all((weights[f"{name}.weight"] != 1).any() for name in ("norm", "neck.0"))  # both LayerNorms have learned
