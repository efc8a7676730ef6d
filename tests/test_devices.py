"""The fixed-shape path that a GPU takes, checked on a CPU and on `meta`; the `gpu` tests need a real one."""

from pathlib import Path

import numpy as np
import pytest
import torch

import focus_continuous
import focus_dreamer
import hunter_env
import ocarl_ppo
import rrl_ppo
import smorl_ppo
import space_pretrain
from helpers import (
    PPO_SCRIPTS,
    TINY,
    TINY_FOCUS,
    TINY_ROBOT,
    agent_of,
    checkpoint,
    crash,
    every_ppo_script,
    refusal,
    result,
    same,
)

GPU = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
needs_a_gpu = pytest.mark.skipif(GPU is None, reason="there is no GPU")


def frames_of(env_id="Hunter-Z4C4-v0", count=8):
    env = hunter_env.make_env(env_id)
    env.reset(seed=0)
    return torch.from_numpy(np.stack([env.step(action % 5)[0] for action in range(count)]))


def outputs_and_gradients(agent, frames):
    agent.zero_grad()
    outputs = agent(*agent.perceive(frames))
    sum(x.square().sum() for x in outputs).backward()
    return [x.detach().cpu() for x in outputs], [p.grad.cpu() for p in agent.parameters() if p.grad is not None]


@pytest.mark.parametrize("env_id", ["Hunter-Z4C4-v0", pytest.param("Crafter-v0", marks=pytest.mark.slow)])
def test_all_64_boxes_give_the_labels_of_the_boxes_present(env_id, monkeypatch):
    agent, frames = agent_of(ocarl_ppo, f"--env-id {env_id}"), frames_of(env_id, 40)
    short = agent.perceive(frames)[1]
    assert agent.detector(ocarl_ppo.to_images(frames))[0].shape[1] < 64
    monkeypatch.setattr(ocarl_ppo, "takes_shortcuts", lambda x: False)
    assert agent.detector(ocarl_ppo.to_images(frames))[0].shape[1] == 64
    assert short.any() and torch.equal(agent.perceive(frames)[1], short)


def test_the_surest_box_labels_its_cell_and_an_absent_one_labels_nothing():
    class Boxes:
        category = staticmethod(lambda glimpse: glimpse)
        appearance = staticmethod(lambda images, glimpse: glimpse)

        def __call__(self, images):
            centre = torch.tensor([[[9.0, 1], [15, 7], [70, -3], [1, 9]]])  # cells 1, 1, 7 (off the edge) and 8
            return torch.tensor([[True, True, True, False]]), centre, None, torch.eye(4)[None, [1, 3, 2, 0]]

    labels = ocarl_ppo.label_cells(Boxes(), torch.zeros(1))[0]
    assert {cell: int(labels[cell]) for cell in labels.nonzero()[:, 0].tolist()} == {1: 2, 7: 3}


@pytest.mark.parametrize(
    ("script", "flags"),
    [(ocarl_ppo, ""), (ocarl_ppo, "--no-residual --category-input --num-heads 1"), (smorl_ppo, "")],
)
def test_the_cpus_shortcuts_give_the_outputs_and_gradients_of_the_equations(script, flags, monkeypatch):
    torch.manual_seed(0)
    agent, frames = agent_of(script, flags), frames_of()
    short = outputs_and_gradients(agent, frames)
    monkeypatch.setattr(script, "takes_shortcuts", lambda x: False)
    torch.testing.assert_close(outputs_and_gradients(agent, frames), short, atol=2e-3, rtol=2e-3)


@every_ppo_script
@pytest.mark.parametrize("preset", ["quick", "paper", "crafter"])
def test_acting_and_the_update_read_no_value_from_the_device(script, preset, monkeypatch):
    """A `meta` tensor has a shape and no values, so any read raises. Only `predict` may read, once."""
    flags = f"--preset {preset}" + (" --drop-prob 0.5 --category-input" if script is ocarl_ppo else "")
    agent = agent_of(script, flags).to("meta")
    inputs, reads = script.perceive(agent, frames_of().numpy()), []
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "cpu", lambda x: reads.append(x.shape) or torch.zeros(x.shape))
        script.predict(agent, inputs)
    assert reads == [(8, 9 + 1)]

    numbers = torch.zeros(8, device="meta")
    batch = script.Batch(list(inputs), numbers.long(), numbers, numbers, numbers)
    optimizer = torch.optim.Adam([p for p in agent.parameters() if p.requires_grad])
    terms = script.gradient_step(agent.args, agent, optimizer, batch.rows(torch.arange(4, device="meta")))
    assert all(x.is_meta for x in terms.values()) and len(optimizer.state) == len(optimizer.param_groups[0]["params"])


def test_meta_would_catch_a_read(monkeypatch):
    monkeypatch.setattr(ocarl_ppo, "takes_shortcuts", lambda x: True)
    with pytest.raises(RuntimeError, match="meta"):
        ocarl_ppo.perceive(agent_of(ocarl_ppo).to("meta"), frames_of().numpy())


def test_space_and_focus_draw_their_random_numbers_on_the_cpu_whose_generator_is_saved():
    def state_after(model, *inputs):
        states = []
        for device in ("cpu", "meta"):
            torch.manual_seed(0)
            model.to(device)(*(x.to(device) if torch.is_tensor(x) else x for x in inputs))
            states.append(torch.get_rng_state())
        return states

    space = space_pretrain.Space(space_pretrain.Args(background_components=2), torch.rand(3, 64, 64))
    assert same(*state_after(space, torch.rand(2, 3, 64, 64), 0.5))
    rssm = focus_dreamer.RSSM(focus_dreamer.SIZES["flat"], 9, 8)
    assert same(*state_after(rssm, torch.zeros(2, *rssm.state_shape), torch.zeros(2, 9)))


def test_focus_evaluates_without_reseeding_a_gpu(monkeypatch):
    seeded = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeded.append)
    with focus_dreamer.aside(1):
        assert seeded == []
    torch.manual_seed(3)
    assert seeded == [3]


def test_a_gpu_that_torch_sees_but_cannot_use_is_passed_over_with_the_reason(monkeypatch, capsys):
    def no_kernels(*size, device="cpu"):
        if device != "cpu":
            raise RuntimeError("CUDA error: no kernel image is available\nand much more")
        return ones(*size)

    ones = torch.ones
    monkeypatch.setattr(torch, "ones", no_kernels)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert rrl_ppo.pick_device("auto") == rrl_ppo.pick_device("auto") == torch.device("cpu")
    said = capsys.readouterr().err
    assert said.count("\n") == 1 and "no kernel image" in said and "Install" in said
    assert "--device cuda" in refusal(rrl_ppo, "--device cuda")


def test_auto_never_takes_mps(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert rrl_ppo.pick_device("auto").type == "cpu"


def test_every_tensor_is_stored_from_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: torch.zeros(x.shape))
    elsewhere = torch.zeros(2, device="meta")
    rrl_ppo.store(Path("checkpoint.pt"), "checkpoint", rrl_ppo.Args(), {"a": {"b": [elsewhere, (elsewhere,)]}})
    first, (second,) = torch.load("checkpoint.pt")["a"]["b"]
    assert first.is_cpu and second.is_cpu


def test_bfloat16_narrows_the_encoder_alone(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    torch.manual_seed(0)
    plain, narrow, dtypes = agent_of(ocarl_ppo), agent_of(ocarl_ppo, "--bfloat16"), []
    narrow.load_state_dict(plain.state_dict())
    for part in (narrow.encoder, narrow.critic):
        part.register_forward_hook(lambda _, inputs, output: dtypes.append(output.dtype))
    (ours, our_grads), (theirs, their_grads) = (outputs_and_gradients(x, frames_of()) for x in (narrow, plain))
    assert dtypes == [torch.bfloat16, torch.float32]
    torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0.02)
    flat = [torch.cat([x.flatten() for x in grads]) for grads in (our_grads, their_grads)]
    assert torch.cosine_similarity(*flat, dim=0) > 0.99


@pytest.mark.parametrize(
    ("has_bfloat16", "flag", "warns"), [(False, "--bfloat16", True), (True, "--bfloat16", False), (False, "", False)]
)
def test_bfloat16_gives_way_to_float32_where_it_is_slower(has_bfloat16, flag, warns, monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    (agent, _), dtypes = ocarl_ppo.prepare(ocarl_ppo.parse_args(f"{TINY} {flag}".split())), set()
    agent.encoder.register_forward_hook(lambda _, inputs, output: dtypes.add(output.dtype))
    outputs_and_gradients(agent, frames_of())
    assert ("runs in float32" in capsys.readouterr().err) == warns
    assert dtypes == {torch.bfloat16 if flag and not warns else torch.float32}


@pytest.mark.parametrize(
    ("device", "is_native", "narrows"), [("cuda", True, True), ("cuda", False, False), ("mps", True, False)]
)
def test_a_gpu_runs_in_bfloat16_only_without_emulation(device, is_native, narrows, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: is_native or including_emulation
    )
    assert ocarl_ppo.is_faster_in_bfloat16(torch.device(device)) == narrows


@pytest.mark.gpu
@needs_a_gpu
@every_ppo_script
def test_a_gpu_agrees_with_the_cpu(script):
    agent, frames = agent_of(script), frames_of()
    expected = outputs_and_gradients(agent, frames)[0]
    torch.testing.assert_close(outputs_and_gradients(agent.to(GPU), frames.to(GPU))[0], expected, atol=2e-2, rtol=2e-2)


@pytest.mark.gpu
@needs_a_gpu
@pytest.mark.parametrize("devices", [(GPU, GPU), (GPU, "cpu"), ("cpu", GPU)], ids=str)
@pytest.mark.parametrize(
    "script", [*PPO_SCRIPTS, focus_dreamer, focus_continuous, space_pretrain], ids=lambda x: x.SCRIPT
)
def test_every_script_trains_on_a_gpu_and_its_checkpoint_moves_both_ways(script, devices, monkeypatch):
    flags, at = {
        focus_dreamer: (f"{TINY_FOCUS} --save-every 8", 16),
        focus_continuous: (f"{TINY_ROBOT} --save-every 50", 50),
        space_pretrain: ("--num-frames 500 --train-steps 150 --save-every 50 --run-dir run", 50),
    }.get(script, (f"{TINY} --save-every 32", 32))
    crash(script, f"{flags} --device {devices[0]}", at, monkeypatch)
    assert checkpoint()["step"] == at and not Path("run/result.json").exists()
    script.main(f"{flags} --device {devices[1]}".split())
    assert (result()["hardware"]["device"] == "cpu") == (devices[1] == "cpu")
