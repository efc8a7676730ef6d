"""The four agents and the ablations, against the paper's equations written out plainly."""

import math

import pytest
import torch
import torch.nn.functional as F

import cnn_ppo
import hunter_env
import ocarl_ppo
import rrl_ppo
import smorl_ppo
from helpers import agent_of, checkpoint, every_ppo_script, same, tiny


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def frames_of(task="Z4C4", count=8):
    return torch.from_numpy(hunter_env.make_envs(f"Hunter-{task}-v0", count).reset(seed=0)[0])


@pytest.mark.parametrize("categories_present", [1, 3, 5])
def test_routing_equals_the_dense_sum_of_eq_5_in_values_and_gradients(categories_present):
    ocmr, cells = ocarl_ppo.OCMR(4).double(), torch.randn(3, 64, 32, dtype=torch.double, requires_grad=True)
    category = torch.randint(categories_present, (3, 64))
    z_hat, q_hat = ocmr.attention(cells)
    z_tilde, one_hot = torch.cat([q_hat, z_hat], 2), F.one_hot(category, 5)
    z_out = sum(f_c(z_tilde) * one_hot[..., c, None] for c, f_c in enumerate(ocmr.experts))
    dense, routed = (z_out + z_hat).amax(1), ocmr(cells, category)
    torch.testing.assert_close(routed, dense)
    leaves, direction = [cells, *ocmr.parameters()], torch.randn_like(dense)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, direction) for y in (routed, dense)))


def test_each_network_is_given_its_own_cells_and_no_others():
    ocmr, category, rows = ocarl_ppo.OCMR(4), torch.randint(4, (2, 64)), []
    for expert in ocmr.experts:
        expert.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    ocmr(torch.randn(2, 64, 32), category)
    assert rows == [int((category == c).sum()) for c in range(5)]


@pytest.mark.parametrize("heads", [1, 2, 4, 8])
def test_attention_is_eq_4_for_each_head(heads):
    attention, width = ocarl_ppo.SelfAttention(32, heads), 32 // heads
    z_hat, q_hat = attention(torch.randn(2, 64, 32))
    parts = zip(*(f(z_hat).split(width, 2) for f in (attention.q, attention.k, attention.v)), strict=True)
    expected = torch.cat([(q @ k.mT / math.sqrt(width)).softmax(2) @ v for q, k, v in parts], 2)
    torch.testing.assert_close(q_hat, attention.out(expected), atol=1e-4, rtol=1e-4)
    assert len(attention(torch.zeros(1, 64, 32))[0][0].unique(dim=0)) == 64  # each cell knows its place


def test_l_cat_sums_over_cells_and_averages_over_frames():
    agent = agent_of(ocarl_ppo)
    agent.f_cat[2].weight.data.zero_()
    agent.f_cat[2].bias.data = torch.tensor([0.6, 0.1, 0.1, 0.1, 0.1]).log()
    category = torch.zeros(2, 64, dtype=torch.long)
    category[0, :4] = 3
    by_hand = -(124 * math.log(0.6) + 4 * math.log(0.1)) / 2
    assert agent(frames_of(count=2), category)[2].item() == pytest.approx(0.01 * by_hand)


def test_l_cat_reaches_the_encoder_and_nothing_past_it():
    agent = agent_of(ocarl_ppo)
    agent(*agent.perceive(frames_of()))[2].backward()
    assert {name.split(".")[0] for name, p in agent.named_parameters() if p.grad is not None} == {"encoder", "f_cat"}


def test_without_l_cat_and_with_every_object_dropped_ocarl_is_rrl():
    ocarl, rrl = agent_of(ocarl_ppo, "--cat-coef 0 --drop-prob 1"), agent_of(rrl_ppo)
    names = {x: x.replace("block.network", "ocmr.experts.0").replace("block", "ocmr") for x in rrl.state_dict()}
    rrl.load_state_dict({ours: ocarl.state_dict()[theirs] for ours, theirs in names.items()})
    outputs = [agent(*agent.perceive(frames_of())) for agent in (ocarl, rrl)]
    torch.testing.assert_close(*outputs)
    for logits, value, auxiliary in outputs:
        (logits.square().sum() + value.sum() + auxiliary).backward()
    for ours, theirs in names.items():
        torch.testing.assert_close(rrl.get_parameter(ours).grad, ocarl.get_parameter(theirs).grad, atol=1e-4, rtol=1e-4)


def test_the_two_ablations_each_remove_their_own_part():
    no_ocap, no_ocmr = agent_of(ocarl_ppo, "--no-ocap"), agent_of(ocarl_ppo, "--no-ocmr")
    frames, category = no_ocap.perceive(frames_of())
    assert no_ocap(frames, category)[2] == 0 and no_ocmr(frames, category)[2] > 0
    assert not torch.equal(no_ocap(frames, category)[1], no_ocap(frames, 0 * category)[1])
    assert torch.equal(no_ocmr(frames, category)[1], no_ocmr(frames, 0 * category)[1])


def test_category_input_lets_even_one_network_see_categories():
    agent = agent_of(ocarl_ppo, "--no-ocmr --category-input")
    frames, category = agent.perceive(frames_of())
    assert not torch.equal(agent(frames, category)[1], agent(frames, 0 * category)[1])


def test_objects_are_dropped_at_the_rate_asked_for():
    frames = frames_of(count=200)
    whole, thinned = (agent_of(ocarl_ppo, f"--drop-prob {p}").perceive(frames)[1] for p in (0, 0.25))
    assert ((thinned == whole) | (thinned == 0)).all()
    assert (thinned > 0).sum() / (whole > 0).sum() == pytest.approx(0.75, abs=0.03)


@pytest.mark.slow
def test_a_disabled_module_is_the_backgrounds_by_name_or_by_number():
    tiny(ocarl_ppo)
    plain = agent_of(ocarl_ppo, "--eval-only --run-dir run")
    plain.load_state_dict(checkpoint()["agent"])
    zombie, inputs = plain.names.index("zombie"), plain.perceive(frames_of())
    before = plain(*inputs)[1]
    plain.ocmr.experts[zombie] = plain.ocmr.experts[0]
    for which in ("zombie", zombie):
        agent = agent_of(ocarl_ppo, f"--eval-only --run-dir run --disable-module {which}")
        agent.load_state_dict(checkpoint()["agent"])
        torch.testing.assert_close(agent(*inputs)[1], plain(*inputs)[1])
        assert not torch.allclose(agent(*inputs)[1], before)


@pytest.mark.slow
@pytest.mark.parametrize("script", [ocarl_ppo, smorl_ppo])
def test_the_detector_is_frozen_deterministic_and_run_once_a_frame(script, monkeypatch):
    agent, frames, looked = agent_of(script), frames_of(), []
    assert same(agent.perceive(frames), agent.perceive(frames))
    propose = script.Detector.propose
    monkeypatch.setattr(script.Detector, "propose", lambda self, x: looked.append(len(x)) or propose(self, x))
    monkeypatch.setattr(script, "evaluate", lambda *_, **__: {"eval": {}})
    tiny(script)
    assert sum(looked) == 2 + 64  # the first frames, then one for each step
    assert all(
        torch.equal(x, checkpoint()["agent"][f"detector.{name}"]) for name, x in agent.detector.state_dict().items()
    )


def test_smorl_copes_with_an_empty_frame():
    agent = agent_of(smorl_ppo)
    agent.detector.grid[-1].bias.data[0] = -100
    objects, present = agent.perceive(frames_of())
    logits, value, _ = agent(objects, present)
    (logits.sum() + value.sum()).backward()
    assert not present.any() and logits.isfinite().all()
    assert all(p.grad.isfinite().all() for p in agent.parameters() if p.requires_grad)


def test_smorl_sees_a_set_of_the_objects_present():
    agent = agent_of(smorl_ppo, "--num-queries 2")
    objects, present = agent.perceive(frames_of())
    grids = hunter_env.make_envs("Hunter-Z4C4-v0", 8).reset(seed=0)[1]["grid"]
    assert present.sum(1).tolist() == (grids > 0).sum((1, 2)).tolist() and len(agent.attention.queries) == 2
    order, junk = torch.randperm(64), torch.randn_like(objects) * ~present[..., None]
    torch.testing.assert_close(agent((objects + junk)[:, order], present[:, order]), agent(objects, present))


def test_the_paper_preset_is_table_3_on_the_impala_encoder():
    args = ocarl_ppo.parse_args([])
    assert (args.gamma, args.gae_lambda, args.clip_coef, args.vf_coef, args.norm_adv) == (0.99, 0.95, 0.2, 0.5, True)
    assert (args.learning_rate, args.max_grad_norm, args.update_epochs, args.cat_coef) == (5e-4, 0.5, 3, 0.01)
    assert (args.num_envs * args.num_steps, args.num_minibatches, args.total_timesteps) == (1024, 4, 5_000_000)
    encoder = cnn_ppo.make_encoder(args.encoder)
    assert encoder(torch.zeros(1, 3, 64, 64)).shape == (1, 32, 8, 8)
    assert sum(p.numel() for p in encoder.parameters()) == 448 + 4 * 2320 + 4640 + 9 * 9248


@pytest.mark.slow
@every_ppo_script
def test_every_agent_runs_with_the_paper_preset_and_says_that_it_is_slow(script, capsys):
    assert tiny(script, "--preset paper")["steps"] == 64
    assert "--preset quick" in capsys.readouterr().out


def test_the_attention_that_videos_show_is_the_attention_that_is_used():
    agent, frames, seen = agent_of(ocarl_ppo), frames_of(), []
    attention = agent.ocmr.attention
    attention.register_forward_hook(lambda _, inputs, output: seen.extend(output))
    agent(*agent.perceive(frames))
    z_hat, q_hat = seen
    v = attention.v(z_hat).unflatten(2, (4, 8)).transpose(1, 2)
    mixed = torch.from_numpy(agent.view(frames.numpy())["attention"]) @ v
    assert torch.allclose(attention.out(mixed.transpose(1, 2).flatten(2)), q_hat, atol=1e-4)


def test_no_residual_leaves_z_hat_out_of_eq_6():
    ocmr, cells = agent_of(ocarl_ppo, "--no-residual").ocmr, torch.randn(2, 64, 32)
    z_hat, q_hat = ocmr.attention(cells)
    expected = ocmr.experts[0](torch.cat([q_hat, z_hat], 2)).amax(1)
    torch.testing.assert_close(ocmr(cells, torch.zeros(2, 64, dtype=torch.long)), expected)


def test_expert_scale_scales_the_experts_and_nothing_else():
    plain = agent_of(ocarl_ppo)
    torch.manual_seed(0)
    for name, scaled in agent_of(ocarl_ppo, "--expert-scale 0.125").named_parameters():
        assert torch.equal(scaled, plain.get_parameter(name) * (0.125 if "experts" in name else 1)), name


def test_experts_that_start_alike_ignore_the_categories_at_first_and_then_part():
    agent, cells = agent_of(ocarl_ppo, "--experts-alike"), torch.randn(2, 64, 32)
    torch.testing.assert_close(*(agent.ocmr(cells, torch.randint(5, (2, 64))) for _ in range(2)))
    tiny(ocarl_ppo, "--experts-alike")
    assert len({checkpoint()["agent"][f"ocmr.experts.{c}.0.weight"].sum().item() for c in range(5)}) == 5
