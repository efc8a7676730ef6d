"""FOCUS with a robot arm: the simulator's masks and measures, the actor's gradient, and whole runs in MuJoCo."""

import contextlib
import importlib.util
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import focus_continuous as focus
import hunter_env
import ocarl_report
from helpers import TINY_ROBOT, checkpoint, crash, curves, refusal, result, same
from ocarl_games.robot import Robot

SHAPES = focus.Shapes(action=4, q=10, slots=3)
PUSHER = "--env-id Pusher-v5 --objects object --camera-distance 2"


def agent_of(flags=""):
    torch.manual_seed(0)
    return focus.Agent(focus.parse_args(f"--preset quick {flags}".split()), SHAPES)


def tiny(flags=""):
    return focus.train(focus.parse_args(f"{TINY_ROBOT} {flags}".split()))


def robot_of(flags=""):
    return contextlib.closing(hunter_env.make_robot(focus.parse_args(flags.split())))


def through(*places):
    """A FetchPush policy that steers the gripper through places, given in metres from its start."""
    ahead = list(places)

    def policy(_frame, q):
        gap = np.array(ahead[0]) - q[:3] / 10
        if np.linalg.norm(gap) < 0.01 and len(ahead) > 1:
            ahead.pop(0)
        return np.append((10 * gap).clip(-0.5, 0.5), 0).astype(np.float32)

    return policy


# ----------------------------------------------------------------------------------------------------------- The method


@pytest.mark.parametrize("model", ["small", pytest.param("paper", marks=pytest.mark.slow)])
def test_the_losses_are_the_sums_over_all_slots_and_pixels(model):
    decoder = (agent := agent_of(f"--model {model}")).model.decoder
    states = torch.randn(2, agent.model.rssm.state_size)
    blocks = torch.randint(3, (2, 16, 16)), torch.rand(2, 3, 16, 16)  # even within a coarse colour's square
    masks, images = (x.repeat_interleave(4, -1).repeat_interleave(4, -2) for x in blocks)
    logits, colours = decoder(states)
    colours = F.interpolate(colours.flatten(0, 1), 64).unflatten(0, (2, 3))
    given = F.one_hot(masks, 3).permute(0, 3, 1, 2)
    losses = decoder.losses(states, images, masks)
    assert torch.isclose(losses["mask"], -(given * logits.log_softmax(1)).sum() / 2, rtol=1e-4)
    errors = given[:, :, None] * (colours - images[:, None]) ** 2
    assert torch.isclose(losses["rgb"], errors.sum() / 2 / 3 / 2, rtol=1e-4)


@pytest.mark.parametrize(("method", "counted"), [("focus", [False, True, True]), ("apt", [False] * 3)])
def test_focus_explores_the_objects_slots_and_apt_none(method, counted):
    agent, matter = agent_of(f"--method {method} --no-mask-particles"), []
    states = torch.randn(3, 4, agent.model.rssm.state_size)
    for slot in agent.model.decoder.slots.data:
        before = agent.exploration_reward(states)
        slot += 1
        matter.append(not torch.equal(agent.exploration_reward(states), before))
    assert matter == counted and before.min() > 0


@pytest.mark.parametrize("model", ["small", pytest.param("paper", marks=pytest.mark.slow)])
def test_mask_particles_are_pixels_of_the_objects_predicted_masks(model):
    agent = agent_of(f"--model {model}")
    for parameter in agent.model.decoder.parameters():  # biases start at 0, and masks nearly even
        parameter.data += 0.03 * torch.randn_like(parameter)
    states = torch.randn(3, 2, agent.model.rssm.state_size)
    masks = agent.model.decoder(states.flatten(0, 1))[0].softmax(1)[:, :, 1::4, 1::4].flatten(2)
    assert torch.allclose(agent.model.decoder.sampled_masks(states.flatten(0, 1)), masks, atol=1e-4)
    expected = focus.object_entropy(masks[:, 1:], agent.args.neighbours).view(3, 2)[1:]
    assert torch.allclose(agent.exploration_reward(states), expected, atol=1e-3) and expected.min() > 0.1


@pytest.mark.parametrize(
    ("flags", "explorers"),
    [("--explorer-gamma 0 --explorer-lambda 0.25", (0, 0.25)), ("--preset paper --model small", (0.5, 0.75))],
)
def test_the_explorer_has_its_own_discount_or_else_the_tasks(flags, explorers):
    agent = agent_of(f"--gamma 0.5 --gae-lambda 0.75 {flags}")
    assert (agent.explorer.args.gamma, agent.explorer.args.gae_lambda) == explorers
    assert (agent.task.args.gamma, agent.task.args.gae_lambda) == (0.5, 0.75)


def test_the_actors_gradient_comes_through_the_dynamics_and_spares_the_critic():
    agent = agent_of()
    torch.nn.init.normal_(agent.model.reward_head[-1].weight)
    starts = torch.randn(8, agent.model.rssm.state_size)

    def gradients():
        loss = agent.behaviour_loss(agent.task, starts)["actor"]
        return torch.autograd.grad(loss, [agent.task.actor[-1].weight, agent.task.critic[-1].weight], allow_unused=True)

    actor, critic = gradients()
    assert actor.any() and critic is None
    agent.model.rssm.action.weight.data.zero_()  # actions now change nothing, which REINFORCE would not notice
    assert not gradients()[0].any()


@pytest.mark.parametrize("method", ["focus", "apt"])
def test_the_rewards_gradient_teaches_the_explorer_before_its_critic_knows_anything(method):
    losses = []
    for flag, learns in (("--reward-gradient", True), ("--no-reward-gradient", False)):
        agent = agent_of(f"--method {method} {flag}")
        loss = agent.behaviour_loss(agent.explorer, torch.randn(8, agent.model.rssm.state_size))["actor"]
        (gradient,) = torch.autograd.grad(loss, agent.explorer.actor[-1].weight)
        assert gradient.isfinite().all() and gradient.any() == learns
        assert not agent.reward_mean.average.requires_grad and not agent.reward_std.average.requires_grad
        losses.append(loss)
    assert torch.equal(*losses)


@pytest.mark.slow
def test_the_actor_learns_what_the_model_pays_for_and_leaves_the_model_alone():
    agent = agent_of("--policy-lr 3e-3 --horizon 1")
    agent.model.rssm.forward = lambda state, action: (F.pad(action, (0, state.shape[1] - 4)), None)
    agent.model.reward_head.forward = lambda states: states[..., :1] - states[..., 1:2]
    learner, starts = focus.Learner(agent.args, agent), torch.randn(32, agent.model.rssm.state_size)
    model = [x.clone() for x in agent.model.parameters()]
    for _ in range(30):
        learner.step("task", agent.task, agent.behaviour_loss(agent.task, starts))
    actions = agent.task.act(starts)[0]
    assert actions[:, 0].mean() > 0.5 > -0.5 > actions[:, 1].mean() and actions.abs().max() <= 1 + 1e-6
    assert same(model, [x.detach() for x in agent.model.parameters()])


@pytest.mark.parametrize("restarts", [True, False])
def test_the_state_resets_inside_a_window(restarts):
    model, last = agent_of().model, []
    embeddings, first = torch.randn(3, 2, 640), torch.tensor([False, False, restarts])[:, None].expand(3, 2)
    for past in (0.0, 1.0):
        embeddings[:2] = past
        torch.manual_seed(0)
        last.append(model.observe(embeddings, torch.full((3, 2, 4), past), first)[0][2])
    assert torch.equal(*last) == restarts


def test_which_actors_learn_when():
    agent = agent_of("--total-timesteps 1e5 --warmup-share 0.1 --pretrain-share 0.8 --task-share 0.3")
    learning = [focus.pairs_learning(agent.args, agent, step) for step in (9_999, 10_000, 70_000, 80_000)]
    assert learning == [[], ["explorer"], ["explorer", "task"], ["task"]]


def test_the_replay_gives_consecutive_steps_and_drops_the_oldest():
    replay = focus.Replay(SHAPES, capacity=7)
    for start in (0, 5):
        replay.add(
            {name: np.zeros(5)[:, *[None] * replay.layout[name].ndim] for name in replay.layout.names}
            | {"reward": start + np.arange(5)}
        )
    restored = focus.Replay(SHAPES, capacity=7)
    restored.load_state_dict(replay.state_dict())
    torch.manual_seed(0)
    rewards = restored.sample(100, 3, "cpu")["reward"]
    assert (rewards.diff(dim=0) == 1).all() and (rewards.min(), rewards.max()) == (3, 9)


def test_the_measures_equal_a_hand_calculation():
    quarter_turn = [math.cos(math.pi / 4), 0, 0, math.sin(math.pi / 4)]
    episode = {
        "reward": np.array([0, 0, 1]),
        "success": np.array([False, False, True]),
        "contact": np.array([False, True, False]),
        "position": np.array([[[0, 0, 0]], [[0.3, 0.4, 0]], [[0, 0, 0]]]),
        "orientation": np.array([[[1, 0, 0, 0]], [quarter_turn], [np.negative(quarter_turn)]]),  # -q is q's rotation
        "masks": np.array([[[1, 0, 0]], [[0, 1, 1]], [[1, 0, 0]]]),
    }
    measures = Robot.measure(episode)
    assert tuple(measures) == Robot.MEASURES and list(measures.values()) == pytest.approx([1, 1, 0.5, 1, math.pi / 2])
    assert Robot.count_overlap(np.array([[[1, 1, 0]]] * 3), episode).tolist() == [[2, 4], [1, 3]]


# -------------------------------------------------------------------------------------------------------- The simulator


@pytest.mark.slow
def test_only_pushing_the_cube_counts_as_contact_moves_its_mask_and_pays():
    with robot_of() as robot:
        idle, _ = robot.play(through((-0.05, 0, -0.01)), seed=1)  # the gripper drags along the table
        pushing, _ = robot.play(through((0, -0.07, 0), (0.08, -0.07, 0), (0.08, 0.09, 0)), seed=1)
    assert Robot.measure(idle)["contact_rate"] == Robot.measure(idle)["return"] == 0
    assert Robot.measure(idle)["positional_displacement"] < 0.005
    assert Robot.measure(pushing)["contact_rate"] > 0.05 and set(pushing["reward"]) == {0, 1}
    assert len(pushing["frame"]) == 51 and 30 < (idle["masks"][0] == 1).sum() < 80
    assert pushing["frame"][-1][pushing["masks"][-1] == 1].max() < 100  # the cube is dark, and the table white
    before, after = (np.nonzero(pushing["masks"][t])[1].mean() for t in (0, -1))
    assert after > before + 5


@pytest.mark.slow
@pytest.mark.parametrize("rim", [True, False])
def test_the_rim_keeps_the_cube_on_the_table_under_any_blow(rim):
    rng, farthest, lowest = np.random.default_rng(0), 0, 1
    with robot_of("--rim" * rim) as robot:
        for seed in range(20):
            robot.reset(seed)
            for t in range(25):  # at the cube as fast as it goes, and then anywhere
                robot.step(np.array([1, 0, 0, 0]) if t < 8 else rng.uniform(-1, 1, 4))
                *place, height = robot.data.xpos[robot.bodies[0]]
                farthest, lowest = max(farthest, *np.abs(place - robot.centre)), min(lowest, height)
        assert (farthest < robot.RIM) == (lowest > 0.4) == rim and farthest > 0.15


@pytest.mark.slow
def test_each_goal_pays_for_a_push_to_its_own_side():
    paths = {
        "left": [(0, -0.07, 0), (0.08, -0.07, 0), (0.08, 0.08, 0)],
        "ahead": [(0.16, 0, 0)],
        "right": [(0, 0.07, 0), (0.08, 0.07, 0), (0.08, -0.08, 0)],
        "behind": [(0, 0.08, 0), (0.15, 0.08, 0), (0.15, 0, 0), (0, 0, 0)],
    }
    for goal, path in paths.items():
        with robot_of(f"--rim --goal {goal}") as robot:
            episode, _ = robot.play(through(*path), seed=1)
        assert episode["reward"][1] == 0 and episode["reward"][-1] == 1


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", PUSHER])
def test_proprioception_does_not_give_the_object_away(flags):
    with robot_of(flags) as robot:
        before = robot.look()
        joint = np.flatnonzero(robot.model.jnt_bodyid == robot.bodies[0])[0]
        robot.data.joint(joint).qpos[0] += 0.1
        robot.mujoco.mj_forward(robot.model, robot.data)
        after = robot.look()
    assert np.allclose(before["q"], after["q"]) and not np.array_equal(before["masks"], after["masks"])


# ----------------------------------------------------------------------------------------------------------- Whole runs


@pytest.mark.slow
def test_each_method_trains_its_own_actors_and_the_report_draws_them():
    for method, explores in {"focus": True, "apt": True, "random": False, "scratch": False}.items():
        outcome = tiny(f"--method {method} --run-dir runs/{method}" + ("" if explores else " --no-mask-particles"))
        steps = {tag: [step for step, _ in points] for tag, points in curves(f"runs/{method}").items()}
        assert steps.get("losses/explorer_actor") == ([50] if explores else None)
        assert steps["losses/task_actor"] == ([50, 100] if method == "scratch" else [100])
        assert (outcome["pretraining"] is None) == (method == "scratch")
    ocarl_report.main(["runs", "--out", "out"])
    exploring, learning = Path("out/report.md").read_text().split("### ")[1:]
    assert all(f"| {name} (" in exploring for name in ("FOCUS", "APT", "Random exploration"))
    assert "| From scratch (" in learning and len(list(Path("out").glob("*.png"))) == 2


@pytest.mark.slow
def test_a_resumed_run_is_bit_identical_and_can_be_evaluated_again(monkeypatch):
    flags = "--total-timesteps 130 --pretrain-share 0.54"  # each phase ends within an episode
    whole = tiny(f"{flags} --run-dir whole --capture-video")
    assert Image.open("whole/videos/explorer.gif").size == Image.open("whole/videos/task.gif").size == (512, 256)
    for at in (50, 70):
        crash(focus, f"{TINY_ROBOT} {flags} --save-every 10", at, monkeypatch)
    tiny(flags)
    assert all(same(checkpoint()[part], checkpoint("whole")[part]) for part in ("agent", "optimizer"))
    assert all(result()[key] == whole[key] for key in ("eval", "pretraining", "measure_curves", "steps"))
    assert focus.train(focus.parse_args("--eval-only --run-dir run".split()))["eval"] == whole["eval"]
    assert "--gamma" in refusal(focus, f"{TINY_ROBOT} {flags} --gamma 0.5")


@pytest.mark.slow
def test_a_pretraining_is_fine_tuned_to_another_goal_with_its_own_settings(monkeypatch):
    tiny("--gamma 0.7 --rim")
    flags = "--pretrained run/pretrained.pt --goal right --device cpu --run-dir next"
    for other, cause in (("--method apt", "--method focus: keep that"), ("--pretrain-share 0.5", "must be 0")):
        assert cause in refusal(focus, f"{flags} {other}")
    actors, player = [], focus.Player
    monkeypatch.setattr(focus, "Player", lambda agent, pair: actors.append(pair is agent.task) or player(agent, pair))
    outcome = focus.train(focus.parse_args(flags.split()))
    assert actors and all(actors) and outcome["steps"] == outcome["started_from"]["steps"] == 50
    assert [outcome["args"][name] for name in ("gamma", "rim", "goal")] == [0.7, True, "right"]
    before, after = torch.load("run/pretrained.pt")["agent"], checkpoint("next")["agent"]
    assert {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])} == {"model", "task"}

    tiny("--seed 2 --run-dir other")
    assert "the source has changed" in refusal(focus, flags.replace("run/", "other/"))
    Path("run/pretrained.pt").unlink()
    assert focus.train(focus.parse_args("--eval-only --run-dir next".split()))["eval"] == outcome["eval"]


@pytest.mark.slow
def test_another_task_trains():
    assert tiny(f"{PUSHER} --total-timesteps 50 --method scratch")["eval"]["Pusher-v5"]["return_mean"] < 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--batch-length 1", "--batch-length"),
        ("--learning-starts 2", "--learning-starts"),
        ("--total-timesteps 10", "--total-timesteps"),
        ("--warmup-share 0.9", "--warmup-share"),
        ("--horizon 1e6", "--horizon"),
        ("--explorer-gamma 1.5", "--explorer-gamma"),
        ("--eval-only", "no checkpoint"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (f"{PUSHER} --goal right", "FetchPush-v4 alone"),
                ("--objects cube", "table0, object0"),
                ("--objects object0,object0", "once"),
                ("--camera nowhere", "head_camera_rgb"),
                ("--objects robot0:laser_link", "does not see"),
                ("--env-id Hunter-Z1C1-v0", "not a MuJoCo task"),
                ("--env-id nowhere:Task-v0", "nowhere"),
                ("--env-id FetchPickAndPlace-v4", "moves its goal"),
                ("--env-id odd_robots:Marked-v0 --objects block", "moves its goal"),
            ]
        ),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(flags, cause):
    assert cause in refusal(focus, f"{TINY_ROBOT} {flags}")
    assert list(Path().iterdir()) == []


def test_without_mujoco_it_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert 'pip install ".[robot]"' in refusal(focus, TINY_ROBOT)


@pytest.mark.slow
def test_without_a_way_to_draw_it_says_so_in_one_line():
    command = [sys.executable, focus.__file__, *TINY_ROBOT.split()]
    outcome = subprocess.run(command, env=os.environ | {"MUJOCO_GL": "crayons"}, capture_output=True, text=True)
    assert outcome.returncode == 1 and outcome.stderr.count("\n") == 1 and "libegl1" in outcome.stderr


@pytest.mark.slow
def test_a_scene_that_each_reset_builds_anew_is_followed_and_the_task_says_what_success_is():
    with robot_of("--env-id odd_robots:Rebuilt-v0 --objects block") as robot:
        episodes = [robot.play(lambda *_: np.zeros(1), seed)[0] for seed in range(4)]
    for measures in map(Robot.measure, episodes):
        assert measures["positional_displacement"] == pytest.approx(0.04)
        assert measures["success_rate"] == 1 and measures["return"] == -4
    assert len({x["frame"][0][x["masks"][0] == 1].mean(0).argmax() for x in episodes}) > 1


@pytest.mark.slow
def test_an_episode_that_is_cut_short_has_no_return():
    flags = "--env-id odd_robots:Rebuilt-v0 --objects block --method scratch --total-timesteps 10"
    assert "--eval-max-steps" in refusal(focus, f"{TINY_ROBOT} {flags} --eval-max-steps 3")
    assert [mean for _, mean in tiny(flags)["curve"]] == [-4, -4]
