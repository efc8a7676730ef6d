"""FOCUS: its equations against figures worked out another way, then Algorithm 1 as a whole."""

import copy
import math
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import focus_dreamer as focus
import hunter_env
from helpers import SHIPPED, TINY_FOCUS, checkpoint, crash, curves, refusal, result, same

Z4C4 = "Hunter-Z4C4-v0"
every_model = pytest.mark.parametrize("model", focus.SIZES)


def agent_of(flags=""):
    torch.manual_seed(0)
    return focus.prepare(focus.parse_args(f"--preset quick --seed 0 {flags}".split()))[0]


def tiny(flags=""):
    return focus.train(focus.parse_args(f"{TINY_FOCUS} {flags}".split()))


def window(steps=3, games=2):
    frames, actions, _ = focus.record_random_play(Z4C4, games, steps, 0)
    batch = {"frame": frames, "action": actions, "masks": hunter_env.read_grids(frames)}
    batch |= {"first": actions < 0, "terminal": actions < 0, "reward": np.ones(actions.shape, np.float32)}
    return {name: torch.from_numpy(x) for name, x in batch.items()}


def states_of(agent, count):
    return torch.randn(count, *agent.model.rssm.state_shape)


@every_model
def test_masks_sum_to_one_and_the_losses_are_the_sums_over_all_slots_and_pixels(model):
    agent, batch = agent_of(f"--model {model}"), window(1)
    decoder, states, frames, grids = agent.model.decoder, states_of(agent, 2), batch["frame"][0], batch["masks"][0]
    masks, colours = decoder.paint(states)
    assert masks.shape == (2, 5, 64, 64, 1) and torch.allclose(masks.sum(1), torch.tensor(1.0))
    assert colours.min() > 0 and colours.max() < 1  # so `paint` has clipped nothing
    given = F.one_hot(grids.repeat_interleave(8, 1).repeat_interleave(8, 2), 5).permute(0, 3, 1, 2)[..., None]
    losses = decoder.losses(states, frames, grids)
    assert torch.isclose(losses["mask"] * decoder.side, -(given * masks.log()).sum() / 2, rtol=1e-4)
    assert torch.isclose(losses["rgb"], (given * (colours - frames[:, None] / 255) ** 2).sum() / 2 / 5 / 2, rtol=1e-4)


def test_no_rgb_gradient_reaches_a_slot_outside_its_mask():
    agent, batch, seen = agent_of(), window(1), []
    agent.model.decoder.body.register_forward_hook(lambda _, __, features: seen.append(features))
    loss = agent.model.decoder.losses(states_of(agent, 2), batch["frame"][0], batch["masks"][0])["rgb"]
    touched = torch.autograd.grad(loss, seen)[0].view(2, 5, 64, -1).ne(0).any(3)
    assert torch.equal(touched, F.one_hot(batch["masks"][0].flatten(1), 5).mT.bool())


@pytest.mark.parametrize("seed", range(3))
def test_the_exploration_reward_equals_brute_force(seed):
    objects = 20 + torch.randn(40, 2, 6, generator=torch.Generator().manual_seed(seed))
    expected = [
        sum(
            math.log(1 + np.mean([max(d - 1e-4, 0) for d in sorted(math.dist(o[k], x[k]) for x in objects)[:5]]))
            for k in range(2)
        )
        for o in objects
    ]
    assert focus.object_entropy(objects, 5).tolist() == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("flags", "explored"),
    [("", {"zombie", "cow"}), ("--explore cow", {"cow"}), ("--detector shipped", {"zombie", "cow", "wall", "hunter"})],
)
def test_the_exploration_reward_ignores_the_other_slots(flags, explored):
    agent, matter = agent_of(f"--no-masked-latents {flags}"), set()  # a mask depends on every slot
    states = states_of(agent, 12).unflatten(0, (3, 4))
    for k, name in enumerate(agent.names):
        before = agent.exploration_reward(states)
        agent.model.decoder.slots.data[k] += 1
        matter |= set() if torch.equal(agent.exploration_reward(states), before) else {name}
    assert matter == explored


@pytest.mark.parametrize("model", ["grid", "flat"])
def test_a_masked_latent_is_each_cells_part_times_its_mask(model):
    agent = agent_of(f"--model {model}")
    decoder, states = agent.model.decoder, states_of(agent, 3)
    masks, parts = decoder(states)[0].exp(), decoder.extract(states).view(3, 5, 64, -1)
    expected = (masks[..., None] * parts)[:, [1, 3]].flatten(2)
    assert torch.allclose(decoder.masked_latents(states, [1, 3]), expected, atol=1e-6)


@pytest.mark.parametrize(("flags", "masked"), [("--masked-latents", True), ("--no-masked-latents", False)])
def test_only_masked_latents_make_the_exploration_reward_follow_the_masks(flags, masked):
    agent = agent_of(flags)
    states = states_of(agent, 12).unflatten(0, (3, 4))
    before = agent.exploration_reward(states)
    agent.model.decoder.mask.weight.data *= 20
    assert torch.equal(agent.exploration_reward(states), before) != masked


@pytest.mark.parametrize("count", [3, 21, 255])
def test_the_best_prediction_over_reward_bins_has_the_rewards_mean(count):
    bins = focus.RewardBins(count)
    rewards = torch.tensor([0, 1, -1, 0.37, 6, -15, 15, 99, -99])
    logits = torch.zeros(len(rewards), count, requires_grad=True)
    (gradient,) = torch.autograd.grad(bins.loss(logits, rewards).sum(), logits)
    target = 1 / count - gradient  # a cross-entropy's gradient is the prediction less the target
    assert torch.allclose(bins.mean(target.clamp(min=1e-12).log()), rewards.clamp(-15, 15), atol=1e-3)
    assert (target > 1e-5).sum(1).max() <= 2


@pytest.mark.slow
def test_the_scored_events_are_those_that_the_game_pays_for(monkeypatch):
    envs = hunter_env.make_envs(Z4C4, 3000)
    frames, actions = envs.reset(seed=0)[0], np.random.default_rng(0).integers(9, size=3000)
    events = {name: x[np.arange(3000), actions] for name, x in focus.action_events(frames).items()}
    _, rewards, died, _, _ = envs.step(actions)
    assert died[events["zombie"]].all() and events["zombie"].any()
    assert np.array_equal((rewards > 0)[~died], (events["cow"] | events["hit"])[~died])

    agent = agent_of()
    monkeypatch.setattr(agent.model, "outcome", lambda _, actions: ((actions >= 5).float(), None))
    predicted = {event: x["predicted"] for event, x in focus.score_rewards(agent, Z4C4, 10).items()}
    assert predicted == {"cow": 0, "zombie": 0, "hit": 1}


def test_lambda_returns_equal_a_hand_calculation():
    rewards, discounts, values = torch.tensor([[1, 0, 2], [0.9, 0, 0.9], [10, 20, 30]])[..., None]
    # R_2 = 2 + 0.9 * 30; R_1 = 0, as the episode ends; R_0 = 1 + 0.9 * (0.25 * 10 + 0.75 * R_1)
    assert focus.lambda_returns(rewards, discounts, values, 0.75)[:, 0].tolist() == pytest.approx([3.25, 0, 29])
    discounts[1] = 0.5  # R_1 = 0.5 * (0.25 * 20 + 0.75 * 29)
    expected = [1 + 0.9 * (2.5 + 0.75 * 13.375), 13.375, 29]
    assert focus.lambda_returns(rewards, discounts, values, 0.75)[:, 0].tolist() == pytest.approx(expected)


@pytest.mark.slow
@every_model
@pytest.mark.parametrize("restarts", [True, False])
def test_the_state_resets_inside_a_window(model, restarts):
    agent, batch, last = agent_of(f"--model {model}"), window(), []
    batch["first"][2] = restarts
    for _ in range(2):
        torch.manual_seed(0)
        last.append(agent.model.observe(batch["frame"], batch["action"], batch["first"])[0][2])
        batch["frame"][:2], batch["action"] = batch["frame"][:2].flip(1), (batch["action"] + 1) % 9  # another past
    assert torch.equal(*last) == restarts


def test_a_player_has_the_states_that_training_computes():
    agent, batch = agent_of(), window(4)
    batch["first"][2, 0] = True
    torch.manual_seed(0)
    expected = agent.model.observe(batch["frame"], batch["action"], batch["first"])[0]
    actions = iter(batch["action"].roll(-1, 0))
    agent.choose, player = lambda *_: (next(actions), None), focus.Player(agent, None)
    torch.manual_seed(0)
    for frames, first, state in zip(batch["frame"], batch["first"], expected, strict=True):
        player.restart(first.numpy())
        player(frames.numpy())
        assert torch.allclose(player.memory[0], state, atol=1e-4)


def test_z_is_drawn_from_its_distribution_and_passes_gradients():
    rssm = agent_of().model.rssm
    state, probs = rssm(torch.zeros(200, 64, 48), torch.zeros(200, 9), torch.ones(200, 64, 24))
    z = state[..., :16] / 4
    assert set(z.unique().tolist()) == {0, 1} and (z.sum(2) == 1).all()
    assert torch.allclose(z.mean((0, 1)), probs[0, 0, 0], atol=0.02)
    assert torch.autograd.grad(z[..., 0].sum(), rssm.posterior[1].weight)[0].any()


def test_the_kl_is_balanced_and_has_a_floor():
    agent = agent_of()
    rssm, states = agent.model.rssm, states_of(agent, 3)
    prior, posterior = rssm.probs(rssm.prior(states[..., 16:])), rssm.probs(torch.randn(3, 64, 16)).requires_grad_()
    kl = torch.distributions.kl_divergence(*map(torch.distributions.Categorical, (posterior, prior))).sum() / 3
    loss = rssm.kl_loss(states, posterior)
    assert torch.isclose(loss, 0.6 * kl) and rssm.kl_loss(states, prior).item() == pytest.approx(0.6)
    weight = rssm.prior[1].weight
    assert torch.allclose(torch.autograd.grad(loss, weight)[0], 0.5 * torch.autograd.grad(kl, weight)[0], atol=1e-4)


def test_spread_is_a_convolution():
    spread, x = focus.Spread(5, 32), torch.randn(3, 64, 5)
    spread.kernel.data.normal_()
    y = spread.first(x - x.mean(1, keepdim=True)).relu().mT.view(3, 32, 8, 8)
    y = F.conv2d(y, spread.kernel.view(32, 1, 15, 15), padding=7, groups=32)
    assert torch.allclose(spread(x), spread.second(y.flatten(2).mT).relu(), atol=1e-3)


@pytest.mark.parametrize("on_task", [True, False])
def test_rewards_shape_the_states_only_in_fine_tuning(on_task):
    model = agent_of().model
    model.reward_head.pooled[1].weight.data.fill_(1)
    model.loss(window(), on_task)[0]["reward"].backward()
    assert (model.rssm.gates[0].weight.grad is not None) == on_task


@pytest.mark.slow
def test_the_actor_solves_a_bandit_and_leaves_the_model_alone():
    agent = agent_of("--horizon 1")
    pair, starts = agent.task, states_of(agent, 1).expand(32, -1, -1)
    optimizer = torch.optim.Adam(pair.parameters(), 1e-3)
    for _ in range(100):
        states, actions, logits = agent.imagine(pair, starts)
        optimizer.zero_grad()
        sum(pair.loss(states, actions, logits, (actions == 6).float(), torch.zeros(1, 32)).values()).backward()
        optimizer.step()
    assert pair.actor(starts[0]).softmax(0)[6] > 0.9 and pair.critic(starts[0]).item() == pytest.approx(1, abs=0.2)
    assert all(p.grad is None for p in agent.model.parameters())


@pytest.mark.slow
def test_the_model_learns_the_masks():
    agent, data = agent_of("--reward-bins 0"), window(2, 400)
    optimizer = torch.optim.Adam(agent.model.parameters(), 3e-3)
    for _ in range(300):
        some = torch.randint(400, (8,))
        optimizer.zero_grad()
        sum(agent.model.loss({name: x[:, some] for name, x in data.items()}, False)[0].values()).backward()
        optimizer.step()
    with torch.no_grad():
        scores = focus.score_masks(agent, "Hunter-Z2C2-v0", 20)
    assert min(x["mean"] for x in scores["posterior"].values()) > 0.7
    assert scores["repeated_5"]["wall"]["mean"] == 1 and scores["repeated_5"]["hunter"]["mean"] < 0.5


@pytest.mark.slow
def test_the_replay_holds_what_happened_and_starts_afresh_for_fine_tuning(monkeypatch):
    emptied, clear = [], focus.Replay.clear

    def copy_and_clear(replay, set_aside=False):
        emptied.append(copy.deepcopy(replay))
        clear(replay, set_aside)

    monkeypatch.setattr(focus.Replay, "clear", copy_and_clear)
    tiny("--env-id toy_games:Counter-v0 --method dreamer --num-envs 1 --total-timesteps 9")
    steps = emptied.pop().sample(1, 13, "cpu")
    assert steps["frame"][:, 0, 0, 0, 0].tolist() == [50, 51, 52, 53] * 3 + [50]
    assert steps["reward"][:, 0].tolist() == [0, 1, 1, 1] * 3 + [0]
    assert steps["first"][:, 0].tolist() == [1, 0, 0, 0] * 3 + [1]
    assert steps["terminal"][:, 0].tolist() == [0, 0, 0, 1] * 3 + [0]

    tiny("--run-dir hunter --env-id Hunter-Z0C1-v0 --num-envs 1 --total-timesteps 160 --train-frequency 80")
    assert len(emptied) == 2
    for replay in emptied:
        steps = {name: x[:, 0] for name, x in replay.sample(1, len(replay.streams[0]), "cpu").items()}
        assert steps["first"][0] and (~steps["first"]).sum() == 80
        assert torch.equal(steps["terminal"], steps["reward"] > 0)  # the time limit is no terminal
        place = (steps["masks"] == hunter_env.HUNTER).flatten(1).byte().argmax(1)
        moved = (place.diff() != 0) & ~steps["first"][1:]
        assert torch.equal(place.diff()[moved], torch.tensor([0, -8, 8, -1, 1])[steps["action"][1:][moved]])


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "held", "updates"), [("--keep-replay", 64, 7), ("--no-keep-replay", 32, 6)])
def test_a_kept_replay_serves_fine_tuning_from_its_first_step(flag, held, updates, monkeypatch):
    replays, sample = [], focus.Replay.sample
    monkeypatch.setattr(focus.Replay, "sample", lambda *x: (replays.append(copy.deepcopy(x[0])), sample(*x))[1])
    tiny(f"{flag} --num-envs 1 --learning-starts 16")
    steps = sample(replays[-1], 1, len(replays[-1].streams[0]), "cpu")
    assert (~steps["first"]).sum() == held and len(replays) == updates


def test_a_share_of_each_batch_rehearses_the_steps_set_aside_even_after_loading():
    replay, loaded = focus.Replay(2, 100, rehearsal=0.375), focus.Replay(2, 100, rehearsal=0.375)
    for _ in range(3):
        replay.add(np.arange(2), reward=1)
    assert replay.sample(8, 3, "cpu")["reward"].eq(1).all()
    replay.clear(set_aside=True)
    for _ in range(20):
        replay.add(np.arange(2), reward=2)
    loaded.load_state_dict(replay.state_dict())
    for either in (replay, loaded):
        assert either.sample(8, 3, "cpu")["reward"].tolist() == [[1, 1, 1, 2, 2, 2, 2, 2]] * 3
    replay.clear()
    assert replay.state_dict()["sizes"] == [[], []]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "set_aside"),
    [("", 32), ("--method dreamer", 16), ("--method dreamer --warmup-share 0.1", 0), ("--keep-replay", 0)],
)
def test_which_steps_a_run_rehearses(flags, set_aside, monkeypatch):
    replays, sample = [], focus.Replay.sample
    monkeypatch.setattr(focus.Replay, "sample", lambda *x: (replays.append(copy.deepcopy(x[0])), sample(*x))[1])
    tiny(f"--rehearsal 0.5 --num-envs 1 {flags}")
    last = replays[-1]
    assert bool(last.earlier) == bool(set_aside)
    for streams, steps in ((last.streams, 64 - set_aside), (last.earlier, set_aside)):
        held = np.frombuffer(b"".join(zlib.decompress(step) for stream in streams for step in stream), last.STEP)
        assert (~held["first"]).sum() == steps


@pytest.mark.parametrize(("weight", "recovers"), [(0, False), (0.001, True)])
def test_only_the_barrier_frees_an_actor_that_is_certain(weight, recovers):
    agent = agent_of(f"--barrier-coef {weight}")
    logits = torch.zeros(1, 1, agent.model.num_actions)
    logits[..., 0] = 40
    optimizer = torch.optim.Adam([logits.requires_grad_()], 1, eps=1e-5)
    states, nothing = states_of(agent, 2)[:, None], torch.zeros(1, 1)
    for _ in range(25):
        optimizer.zero_grad()
        sum(agent.task.loss(states, nothing.long(), logits, nothing, nothing).values()).backward()
        optimizer.step()
    assert (logits.softmax(2)[0, 0, 0] < 0.9) == recovers


def test_the_pixel_error_falls_on_the_kind_and_the_frame_that_are_drawn_wrong(monkeypatch):
    agent = agent_of()
    frames, _, _ = focus.record_random_play(Z4C4, 6, 6, 0)
    drawn = frames[4:] / 255
    cows = hunter_env.read_grids(frames[5]) == hunter_env.HUNTER_KINDS.index("cow")
    drawn[1, cows.repeat(8, 1).repeat(8, 2)] += 10 / 255
    pictures = iter(torch.from_numpy(drawn)[:, :, None])
    monkeypatch.setattr(agent.model.decoder, "paint", lambda states: (1, next(pictures)))
    scores, perfect = focus.score_pixels(agent, Z4C4, 6), dict.fromkeys(hunter_env.HUNTER_KINDS, 0)
    assert scores["posterior"] == pytest.approx(perfect, abs=1e-6)
    assert scores["open_loop_1"] == pytest.approx(perfect | {"cow": 10}, abs=1e-6)


@pytest.mark.slow
def test_annealing_lowers_every_learning_rate_over_the_second_half(monkeypatch):
    rates = []

    def note(learner, batch, phase):
        rates.append([group["lr"] for group in learner.optimizer.param_groups])

    monkeypatch.setattr(focus.Learner, "update", note)
    tiny("--anneal-lr --learning-rate 0.32 --policy-lr 0.032")
    assert np.allclose(rates, np.outer([32, 32, 32, 32, 26, 18, 10, 2], [0.01, 0.001, 0.001]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "acting", "learning"),
    [
        ("focus", ["nobody", "explorer", "task"], {"explorer": [24, 32], "task": [24, 32, 40, 48, 56, 64]}),
        ("random", ["nobody", "nobody", "task"], {"task": [24, 32, 40, 48, 56, 64]}),
        ("dreamer", ["nobody", "task", "task"], {"task": [24, 32, 40, 48, 56, 64]}),
    ],
)
def test_who_acts_and_who_learns_in_each_phase(method, acting, learning, monkeypatch):
    players, step, call = [], hunter_env.Episodes.step, focus.Player.__call__
    actors = []
    monkeypatch.setattr(focus.Player, "__call__", lambda self, frames: (players.append(self), call(self, frames))[1])

    def note_the_actor(games, actions):
        pair = players[-1].pair
        actors.append("nobody" if pair is None else "task" if pair is players[-1].agent.task else "explorer")
        return step(games, actions)

    monkeypatch.setattr(hunter_env.Episodes, "step", note_the_actor)
    outcome = tiny(f"--method {method} --save-every 8")
    assert actors == [acting[0]] * 8 + [acting[1]] * 8 + [acting[2]] * 16
    steps = {tag.split("/")[1][:-7]: [x for x, _ in points] for tag, points in curves().items() if "_critic" in tag}
    assert steps == learning
    assert outcome["masks"] == ("none" if method == "dreamer" else "true grid")
    assert Path("run/pretrained.pt").exists() == bool(outcome["pretraining"]) == (method != "dreamer")


@pytest.mark.slow
def test_what_a_finished_run_holds_and_evaluating_it_again():
    outcome = tiny("--capture-video")
    assert (outcome["format"], outcome["steps"], outcome["pretraining"]["steps"]) == (1, 64, 32)
    assert set(outcome["pretraining"]) == {"steps", "eval", "interactions", "imagined_reward"}
    assert Image.open("run/model.png").size == (10 * 66 + 8, 7 * 66) and Path(f"run/videos/{Z4C4}.gif").exists()
    assert Image.open("run/videos/explorer.gif").size == (512, 256)
    assert EventAccumulator("run").Reload().Tags()["images"] == ["model"]
    assert focus.train(focus.parse_args("--eval-only --run-dir run".split()))["eval"] == outcome["eval"]
    assert tiny() == outcome == result()


def test_the_explorers_film_shows_each_frame_beside_the_predicted_masks(monkeypatch):
    monkeypatch.setattr(focus, "FILMED_STEPS", 2)
    agent, reel = agent_of(), []
    masks = torch.zeros(1, 5, 64, 64, 1)
    masks[0, hunter_env.COW, :8] = 1  # the model sees cows along the top, whatever is there
    monkeypatch.setattr(agent.model.decoder, "paint", lambda state: (masks, None))
    monkeypatch.setattr(hunter_env, "save_gif", lambda frames, path: reel.extend(frames))
    focus.film_explorer(agent, Z4C4, Path("explorer.gif"))
    left, right = np.hsplit(reel[0], 2)
    assert np.array_equal(left, hunter_env.make_env(Z4C4).reset(seed=hunter_env.evaluation_seed(0))[0])
    assert (right[:8] == (0, 158, 115)).all() and np.array_equal(right[8:], left[8:] // 2)


@pytest.mark.slow
def test_fine_tuning_on_another_task_starts_from_the_saved_modules():
    tiny(f"--detector {SHIPPED / 'hunter.pt'} --pretrain-share 1")
    flags = "--pretrained run/pretrained.pt --env-id Hunter-Z1C1-v0 --run-dir next --eval-episodes 2"
    outcome = focus.train(focus.parse_args(f"{flags} --learning-rate 1e-9".split()))
    assert (outcome["masks"], outcome["pretraining"], outcome["args"]["batch_length"]) == ("detector", None, 3)
    assert outcome["started_from"]["tasks"] == [Z4C4]
    before, after = torch.load("run/pretrained.pt")["agent"], checkpoint("next")["agent"]
    changed = {x.split(".")[0] for x in before if "." in x and not torch.allclose(before[x], after[x], atol=1e-6)}
    assert changed == {"task"}
    assert "--model grid" in refusal(focus, f"{flags} --run-dir other --model flat")
    assert "17 actions" in refusal(focus, f"{flags} --run-dir other --env-id Crafter-v0")
    Path("run/pretrained.pt").unlink()
    assert focus.train(focus.parse_args("--eval-only --run-dir next".split()))["eval"] == outcome["eval"]


def test_a_detector_leaves_the_true_grid_out_of_training(monkeypatch):
    monkeypatch.setattr(hunter_env, "read_grids", None)
    agent = agent_of("--detector shipped")
    frames = hunter_env.make_envs(Z4C4, 4).reset(seed=0)
    assert np.array_equal(
        np.array(agent.names)[agent.label(frames[0])], np.array(hunter_env.HUNTER_KINDS)[frames[1]["grid"]]
    )
    assert focus.Player(agent, agent.task)(frames[0]).shape == (4,) and agent.model.q_head is None


@pytest.mark.slow
def test_a_resumed_run_is_bit_identical_and_evaluation_changes_nothing(monkeypatch):
    tiny("--rehearsal 0.5 --run-dir whole --capture-video")
    advance = focus.Run.advance
    for at in (16, 24, 32, 48):  # in each phase, and at the hand-over

        def crash(run, step, scalars, at=at):
            advance(run, step, scalars)
            if step == at:
                raise MemoryError

        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr(focus.Run, "advance", crash)
            tiny("--rehearsal 0.5 --save-every 8 --eval-every 24")
    tiny("--rehearsal 0.5")
    assert all(same(checkpoint()[part], checkpoint("whole")[part]) for part in ("agent", "optimizer", "games"))
    assert all(result()[key] == result("whole")[key] for key in ("eval", "pretraining", "curve"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--env-id Crafter-v0", "--model flat --masked-latents --reward-bins 5", "--preset paper --masked-latents"]
)
def test_other_games_and_models_train(flags):
    outcome = tiny(f"{flags} --eval-episodes 1")
    assert outcome["masks"] == ("detector" if "Crafter" in flags else "true grid")
    assert {"losses/model_mask", "losses/explorer_actor", "losses/task_actor"} <= set(curves())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--method apt", "apt"),
        ("--explore sheep", "3 (cow)"),
        ("--explore background", "--explore background"),
        ("--pretrain-share 1.5", "--pretrain-share"),
        ("--warmup-share 0.9", "--warmup-share"),
        ("--reward-bins 20", "odd"),
        ("--batch-length 1", "--batch-length"),
        ("--learning-starts 2", "--learning-starts"),
        ("--buffer-size 2", "--buffer-size"),
        ("--total-timesteps 10", "--total-timesteps"),
        ("--horizon 1e6", "--horizon"),
        ("--pretrained nowhere.pt", "nowhere.pt"),
        (f"--pretrained {SHIPPED / 'hunter.pt'}", "detector file"),
        (f"--detector {SHIPPED / 'crafter.pt'}", "made for Crafter"),
        ("--env-id toy_games:Counter-v0", "space_pretrain.py --env-id toy_games:Counter-v0"),
        ("--eval-only", "no checkpoint"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(flags, cause):
    assert cause in refusal(focus, f"{TINY_FOCUS} {flags}")
    assert list(Path().iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("given", ["run", "renamed"])
def test_fine_tuning_resumes_after_its_source_is_renamed(given, monkeypatch, capsys):
    tiny()
    flags = "--pretrained {}/pretrained.pt --run-dir next --eval-episodes 2 --save-every 8"
    crash(focus, flags.format("run"), 16, monkeypatch)
    Path("run").rename("renamed")
    focus.main(flags.format(given).split())
    assert "Resuming at step 16" in capsys.readouterr().out and result("next")["steps"] == 32
