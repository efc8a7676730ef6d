"""FOCUS (Ferraro et al. 2025) with a robot arm: continuous actions, proprioception and masks from MuJoCo.

    python focus_continuous.py --preset quick                  # FetchPush: explore, then push the cube to a goal
    python focus_continuous.py --preset quick --method apt     # a baseline: explore by the whole state's entropy
    python focus_continuous.py --preset quick --env-id Pusher-v5 --objects object --camera-distance 2

From Algorithm 1 to the code (docs/robot.md says what differs from the original, and why):
    line 10, 26     the world model         RSSM, ObjectDecoder, WorldModel.loss
    line 11         exploration reward      object_entropy
    line 11, 12     learning in imagination ActorCritic, Agent.behaviour_loss
    line 1-31       the two phases          train
"""

import contextlib
import copy
import ctypes
import hashlib
import importlib.metadata
import importlib.util
import io
import itertools
import json
import math
import os
import platform
import re
import signal
import sys
import threading
import time
import typing
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import hunter_env

# ------------------------------------------------------------------------------------------------------------- Settings


class Range(NamedTuple):
    """The values that a flag may take."""

    low: float
    high: float = 2**31 - 1
    low_allowed: bool = True


Int = Annotated[  # an int flag that also takes 1e6
    int,
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda words: whole_number(words),
        is_instance=lambda value: type(value) is int,
        str_from_instance=lambda value: [str(value)],
    ),
]
Count = Annotated[Int, Range(1)]
Positive = Annotated[float, Range(0, low_allowed=False)]
Weight = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]

FETCH_PUSH = "gymnasium_robotics:FetchPush-v4"


@dataclass
class Args:
    """Train FOCUS on a MuJoCo task. The defaults shown are the original's. The same command again resumes a run."""

    method: Literal["focus", "apt", "random", "scratch"] = "focus"  # how it explores; scratch only learns the task
    model: Literal["paper", "small"] = "paper"  # the original's sizes, or those for a CPU

    env_id: str = FETCH_PUSH  # or module:Id, for any Gymnasium task in MuJoCo
    objects: str = "object0"  # the bodies that get a slot each, with commas between them
    camera: str = ""  # one of the task's own cameras; by default, one that looks down at the objects
    camera_distance: Positive = 0.75  # from that camera to the objects, in metres
    preset: Literal["paper", "quick"] = "paper"  # the paper's settings or the laptop recipe; other flags override it
    seed: Annotated[Int, Range(0)] = 1  # seeds the weights, the episodes and the actions
    total_timesteps: Count = 1_050_000  # steps of both phases together
    pretrain_share: Share = 1 / 1.05  # the share of those steps that is pre-training; the rest is fine-tuning
    warmup_share: Share = 0.0  # the share at the start with random actions, in which only the model learns
    task_share: Share = 1.0  # the share at the end in which the task's actor-critic learns; it always does on its task
    learning_starts: Count = 2000  # steps before the first update, and again once the replay is emptied
    train_frequency: Count = 5  # tau: steps for each update
    buffer_size: Count = 500_000  # steps that the replay holds
    batch_size: Count = 32  # windows in a batch
    batch_length: Count = 32  # steps in a window
    num_starts: Count = 1024  # states of the batch from which to imagine
    horizon: Count = 15  # steps to imagine
    neighbours: Count = 30  # nearest particles in r_expl
    reward_gradient: bool = False  # the explorer's gradient passes through r_expl too, not only through its critic
    mask_particles: bool = False  # FOCUS's r_expl compares the objects' predicted masks, not their latents
    learning_rate: Positive = 3e-4  # Adam's step size for the world model
    policy_lr: Positive = 8e-5  # and for the actors and critics
    gamma: Share = 0.99  # discount factor
    gae_lambda: Share = 0.95  # lambda of the lambda-returns
    explorer_gamma: Annotated[float | None, Range(0, 1)] = None  # the explorer's own; by default, --gamma
    explorer_lambda: Annotated[float | None, Range(0, 1)] = None  # the explorer's own; by default, --gae-lambda
    ent_coef: Weight = 0.0  # weight of the entropy bonus
    proprioception_coef: Weight = 1.0  # weight of its loss
    max_grad_norm: Positive = 100.0  # gradients are clipped to this norm

    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto takes the best at hand
    run_dir: str = ""  # the run's folder; by default under runs/, named after the settings
    exp_name: str = ""  # a name of your own, for the run's folder and its row in the report
    track: bool = False  # log to Weights & Biases too (pip install wandb)
    wandb_project_name: str = "ocarl"  # its project there
    wandb_entity: str | None = None  # and its team
    save_every: Count = 10_000  # steps between checkpoints
    eval_every: Count = 50_000  # steps between evaluations during training, which play a fifth of --eval-episodes
    eval_episodes: Annotated[Int, Range(1, 100_000)] = 100  # at the end of each phase
    eval_only: bool = False  # evaluate the checkpoint in --run-dir, with its own settings, into its eval/ folder
    capture_video: bool = False  # save GIFs of the explorer and of the final policy under videos/

    preset_values: tyro.conf.Suppress[dict[str, Any] | None] = None  # not a flag: a run keeps the preset it began with

    # Flags that start like this leave training as it is, and so may differ when a run is resumed or evaluated.
    FREE: ClassVar[tuple[str, ...]] = (
        "device",
        "run_dir",
        "preset_",
        "track",
        "wandb_",
        "save_every",
        "eval_",
        "capture_video",
    )


PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "quick": {
        "model": "small",
        "total_timesteps": 150_000,
        "pretrain_share": 0.8,
        "warmup_share": 0.08,
        "task_share": 0.3,
        "train_frequency": 10,
        "batch_size": 16,
        "batch_length": 6,
        "num_starts": 96,
        "horizon": 6,
        "reward_gradient": True,
        "mask_particles": True,
        "learning_rate": 1e-3,
        "policy_lr": 3e-4,
        "gamma": 0.9,
        "gae_lambda": 0.8,
        "explorer_gamma": 0.98,
        "explorer_lambda": 0.9,
        "ent_coef": 3e-3,
        "proprioception_coef": 30.0,
        "eval_every": 7500,
    },
}

FRAME = 64  # a frame's side, in pixels
SAMPLED = slice(1, None, 4)  # the rows and columns at which --mask-particles reads a mask


class Sizes(NamedTuple):
    categoricals: int  # z
    classes: int
    hidden: int  # h, and the RSSM's hidden layers
    extractor: tuple[int, ...]  # its hidden layers, then an object's latent
    mlp: tuple[int, ...]  # the hidden layers of every other network


SIZES = {
    "paper": Sizes(categoricals=32, classes=32, hidden=200, extractor=(512, 512, 1536), mlp=(400, 400, 400, 400)),
    "small": Sizes(categoricals=16, classes=16, hidden=128, extractor=(128, 16), mlp=(128, 128)),
}

# ------------------------------------------------------------------------------------------------------ The world model


def linear(inputs: int, outputs: int, gain: float = 2**0.5) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def elu_mlp(*widths: int) -> nn.Sequential:
    """Layers with an ELU after each."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [linear(inputs, outputs, gain=1), nn.ELU()]
    return nn.Sequential(*layers)


def make_head(sizes: Sizes, outputs: int, gain: float) -> nn.Sequential:
    """States (..., z + h) -> (..., outputs)."""
    features = sizes.categoricals * sizes.classes + sizes.hidden
    return nn.Sequential(elu_mlp(features, *sizes.mlp), linear(sizes.mlp[-1], outputs, gain))


def make_frame_encoder(model: str) -> tuple[nn.Sequential, int]:
    """Images (B, 3, 64, 64) -> codes, and their length."""
    layers: list[nn.Module] = []
    if model == "paper":
        for inputs, outputs in itertools.pairwise((3, 48, 96, 192, 384)):
            layers += [nn.Conv2d(inputs, outputs, 4, stride=2), nn.ELU()]
        return nn.Sequential(*layers, nn.Flatten()), 384 * 2 * 2
    layers += [nn.Conv2d(3, 16, 4, stride=4), nn.ReLU()]  # 16x16
    layers += [nn.Conv2d(16, 32, 4, stride=2, padding=1), nn.ReLU()]  # 8x8
    layers += [nn.Conv2d(32, 32, 4, stride=2, padding=1), nn.ReLU()]  # 4x4
    return nn.Sequential(*layers, nn.Flatten(), nn.LayerNorm(32 * 4 * 4)), 32 * 4 * 4


class PixelDecoder(nn.Sequential):
    """The original's: object latents (B, latent) -> a mask's logits (B, 64, 64) and colours (B, 3, 64, 64)."""

    def __init__(self, latent: int) -> None:
        super().__init__(nn.Unflatten(1, (latent, 1, 1)))
        for inputs, outputs, size in ((latent, 192, 5), (192, 96, 5), (96, 48, 6)):
            self.extend([nn.ConvTranspose2d(inputs, outputs, size, stride=2), nn.ELU()])
        self.append(nn.ConvTranspose2d(48, 1 + 3, 6, stride=2))

    def forward(self, objects: Tensor) -> tuple[Tensor, Tensor]:
        pixels = super().forward(objects)
        return pixels[:, 0], pixels[:, 1:]

    def sampled_logits(self, objects: Tensor) -> Tensor:
        """The mask's logits at the SAMPLED pixels: (B, 16, 16)."""
        return self(objects)[0][:, SAMPLED, SAMPLED]


class PatchDecoder(nn.Module):
    """The same from a few features for each patch of 8x8 pixels. Its colours are coarser: (B, 3, 16, 16)."""

    ACROSS, FEATURES = 8, 32

    def __init__(self, latent: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(linear(latent, 128), nn.ReLU(inplace=True))
        self.patches = nn.Sequential(linear(128, self.ACROSS**2 * self.FEATURES), nn.ReLU(inplace=True))
        self.mask = linear(self.FEATURES, (FRAME // self.ACROSS) ** 2, gain=0.1)
        self.rgb = linear(self.FEATURES, 3 * 2**2, gain=0.1)

    def forward(self, objects: Tensor) -> tuple[Tensor, Tensor]:
        patches = self.patches(self.hidden(objects)).unflatten(1, (-1, self.FEATURES))
        return self.assemble(self.mask(patches), 1).squeeze(1), self.assemble(self.rgb(patches), 3)

    def sampled_logits(self, objects: Tensor) -> Tensor:
        """The mask's logits at the SAMPLED pixels, without computing the others: (B, 16, 16)."""
        patches = self.patches(self.hidden(objects)).unflatten(1, (-1, self.FEATURES))
        side = FRAME // self.ACROSS
        pixels = torch.arange(side**2, device=objects.device).view(side, side)[SAMPLED, SAMPLED].flatten()
        return self.assemble(F.linear(patches, self.mask.weight[pixels], self.mask.bias[pixels]), 1).squeeze(1)

    def assemble(self, patches: Tensor, channels: int) -> Tensor:
        """(B, patches, channels x side x side) -> (B, channels, ACROSS x side, ACROSS x side)."""
        side = math.isqrt(patches.shape[2] // channels)
        pixels = patches.view(-1, self.ACROSS, self.ACROSS, channels, side, side).permute(0, 3, 1, 4, 2, 5)
        return pixels.reshape(-1, channels, self.ACROSS * side, self.ACROSS * side)


def to_images(frames: Tensor) -> Tensor:
    """Frames (B, 64, 64, 3) uint8 -> images (B, 3, 64, 64) in [0, 1], channels last in memory, as convolutions like."""
    return frames.permute(0, 3, 1, 2).float().div_(255)


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def sample_straight_through(probs: Tensor) -> Tensor:
    """One-hot samples along the last axis, with the gradient of their probabilities."""
    uniform = torch.rand(*probs.shape[:-1], 1, dtype=probs.dtype).to(probs.device)  # on the CPU, like the actions
    drawn = (probs.detach().cumsum(-1)[..., :-1] < uniform).sum(-1, keepdim=True)
    zeros_with_gradient = probs - probs.detach()
    return zeros_with_gradient.scatter_add(-1, drawn, torch.ones_like(uniform))


class RSSM(nn.Module):
    """The recurrent state-space model of Dreamer. A state joins z, one-hot categoricals, and h, a GRU's memory."""

    def __init__(self, sizes: Sizes, action_size: int, embedding: int) -> None:
        super().__init__()
        self.sizes = sizes
        z, h = sizes.categoricals * sizes.classes, sizes.hidden  # their lengths
        self.state_size = z + h
        self.inputs = linear(z, h, gain=1)
        self.action = linear(action_size, h)  # a layer of its own, or z's many inputs would drown it
        self.gates = nn.Sequential(linear(2 * h, 3 * h), nn.LayerNorm(3 * h))
        self.prior = nn.Sequential(elu_mlp(h, h), linear(h, z, gain=1))
        norm = nn.LayerNorm(z)  # nearly even logits would make z noise, and the frames slow to matter
        nn.init.constant_(norm.weight, 2)
        self.posterior = nn.Sequential(elu_mlp(h + embedding, h), linear(h, z, gain=1), norm)

    def forward(self, state: Tensor, action: Tensor, embedding: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The state after an action, and z's distribution: the posterior or, with no frame, the prior."""
        z, h = state.split([self.state_size - self.sizes.hidden, self.sizes.hidden], 1)
        h = self.gru_step(F.elu(self.inputs(z) + self.action(action)), h)
        probs = self.probs(self.prior(h) if embedding is None else self.posterior(torch.cat([h, embedding], 1)))
        return torch.cat([sample_straight_through(probs).flatten(1), h], 1), probs

    def gru_step(self, x: Tensor, h: Tensor) -> Tensor:
        reset, candidate, update = self.gates(torch.cat([x, h], 1)).chunk(3, 1)
        candidate = (reset.sigmoid() * candidate).tanh()
        return h.lerp(candidate, (update - 1).sigmoid())  # the - 1 makes it keep h at first

    def probs(self, logits: Tensor) -> Tensor:
        floor = 0.001  # a little of the uniform distribution keeps the KL finite
        return (1 - floor) * logits.unflatten(-1, (-1, self.sizes.classes)).softmax(-1) + floor / self.sizes.classes

    def kl_loss(self, states: Tensor, posterior: Tensor) -> Tensor:
        """L_KL pulls the prior to the posterior five times as hard as the other way, and neither below one nat."""

        def kl(q: Tensor, p: Tensor) -> Tensor:
            return (q * (q / p).log()).sum((-2, -1)).mean().clamp(min=1)

        prior = self.probs(self.prior(states[..., -self.sizes.hidden :]))
        return 0.5 * kl(posterior.detach(), prior) + 0.1 * kl(posterior, prior.detach())


class ObjectDecoder(nn.Module):
    """States -> a latent o_k for each of K slots -> its mask and its colours. Slot 0 has the robot and the rest."""

    def __init__(self, model: str, state_size: int, num_slots: int) -> None:
        super().__init__()
        *hidden, latent = SIZES[model].extractor
        self.embed = linear(state_size, hidden[0])
        self.slots = nn.Parameter(torch.randn(num_slots, hidden[0]))  # the first layer's weights for onehot(k)
        self.extractor = nn.Sequential(nn.ELU(), elu_mlp(*hidden), linear(hidden[-1], latent, gain=1))
        self.body = PixelDecoder(latent) if model == "paper" else PatchDecoder(latent)

    def extract(self, states: Tensor) -> Tensor:
        """The object latent extractor: states (B, z + h) -> o (B, K, latent)."""
        return self.extractor(self.embed(states)[:, None] + self.slots)

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The masks' logits (B, K, 64, 64), and colours (B, K, 3, height, width) around 0."""
        logits, colours = self.body(self.extract(states).flatten(0, 1))
        return logits.unflatten(0, (len(states), -1)), colours.unflatten(0, (len(states), -1))

    def sampled_masks(self, states: Tensor) -> Tensor:
        """Each slot's share of the SAMPLED pixels: (B, K, 256). Unlike its latent, this says little about the arm."""
        logits = self.body.sampled_logits(self.extract(states).flatten(0, 1))
        return logits.flatten(1).unflatten(0, (len(states), -1)).softmax(1)

    def losses(self, states: Tensor, images: Tensor, masks: Tensor) -> dict[str, Tensor]:
        """L_mask and L_rgb. `masks` (B, 64, 64) gives each pixel's slot."""
        logits, colours = self(states)
        batch, num_slots = logits.shape[:2]
        # The given masks zero every other slot's error. A coarse colour is held against the middle of its square.
        side = FRAME // colours.shape[-1]
        middles = slice(side // 2, None, side)
        owners = masks[:, None, None, middles, middles].expand(-1, 1, 3, -1, -1)
        error = F.mse_loss(colours.gather(1, owners).squeeze(1), images[..., middles, middles], reduction="sum")
        return {
            "mask": F.cross_entropy(logits, masks, reduction="sum") / batch,
            "rgb": side**2 * error / (2 * batch * num_slots),
        }


class Shapes(NamedTuple):
    """What a task fixes of the networks."""

    action: int
    q: int  # proprioception
    slots: int  # K: one for each object, and one more


class WorldModel(nn.Module):
    def __init__(self, args: Args, shapes: Shapes) -> None:
        super().__init__()
        self.args, sizes = args, SIZES[args.model]
        self.encoder, frame_code = make_frame_encoder(args.model)
        self.q_encoder = elu_mlp(shapes.q, *sizes.mlp)
        self.rssm = RSSM(sizes, shapes.action, frame_code + sizes.mlp[-1])
        self.decoder = ObjectDecoder(args.model, self.rssm.state_size, shapes.slots)
        self.q_head = make_head(sizes, shapes.q, gain=1)
        self.reward_head = make_head(sizes, 1, gain=0)

    def encode(self, images: Tensor, q: Tensor) -> Tensor:
        """Images (B, 3, 64, 64) around 0, and proprioception -> e. The masks are targets only, never inputs."""
        return torch.cat([self.encoder(images), self.q_encoder(symlog(q))], 1)

    def observe(self, embeddings: Tensor, actions: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """The states and posteriors of windows (T, B). `actions` led to the frames; `first` marks an episode's."""
        state, states, posteriors = embeddings.new_zeros(first.shape[1], self.rssm.state_size), [], []
        goes_on = (~first).float()[..., None]
        goes_on[0] = 0  # a window, like an episode, starts from nothing
        for embedding, action, keep in zip(embeddings, actions, goes_on, strict=True):
            state, posterior = self.rssm(state * keep, action * keep, embedding)
            states.append(state)
            posteriors.append(posterior)
        return torch.stack(states), torch.stack(posteriors)

    def loss(self, batch: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """The terms of the model's loss, and the batch's states (T x B, z + h)."""
        steps = {name: x.flatten(0, 1) for name, x in batch.items()}
        images = to_images(steps["frame"]) - 0.5
        embeddings = self.encode(images, steps["q"]).unflatten(0, batch["first"].shape)
        states, posterior = (x.flatten(0, 1) for x in self.observe(embeddings, batch["action"], batch["first"]))
        terms = self.decoder.losses(states, images, steps["masks"].long())
        terms["kl"] = self.rssm.kl_loss(states, posterior)
        q_error = (self.q_head(states) - symlog(steps["q"])).square().sum(1).mean()
        terms["proprioception"] = self.args.proprioception_coef * q_error
        terms["reward"] = F.mse_loss(self.reward_head(states.detach())[:, 0], steps["reward"]) / 2
        return terms, states.detach()


# ---------------------------------------------------------------------------------------------- Learning in imagination


def object_entropy(objects: Tensor, neighbours: int) -> Tensor:
    """r_expl of each particle: how far its objects (P, K, latent) lie from the nearest of their kind in the others."""
    particles = (objects - objects.mean(0)).transpose(0, 1)  # centred, so that rounding does not swamp small distances
    nearest = torch.cdist(particles, particles).topk(min(neighbours, len(objects)), largest=False).values
    return (nearest - 1e-4).clamp(min=0).mean(2).log1p().sum(0)


def lambda_returns(rewards: Tensor, discounts: Tensor, values: Tensor, gae_lambda: float) -> Tensor:
    """R_0 to R_(H-1). Each argument is (H, B) and belongs to the states s_1 to s_H."""
    returns = [values[-1]]
    for t in reversed(range(len(rewards))):
        returns.append(rewards[t] + discounts[t] * values[t].lerp(returns[-1], gae_lambda))
    return torch.stack(returns[:0:-1])


class Moving(nn.Module):
    """The moving average of a statistic, over about the last hundred updates."""

    average: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("average", torch.zeros(()))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, value: Tensor) -> Tensor:
        self.count += 1
        rate = self.count.reciprocal().clamp(min=0.01)  # a plain mean, until there are a hundred
        return self.average.lerp_(value, rate).clone()


class ActorCritic(nn.Module):
    """The actor climbs the gradient of the imagined return, which reaches it through the model's dynamics."""

    def __init__(self, args: Args, action_size: int) -> None:
        super().__init__()
        self.args, sizes = args, SIZES[args.model]
        self.actor = make_head(sizes, 2 * action_size, gain=0.01)
        self.critic = make_head(sizes, 1, gain=0)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.return_range = Moving()

    def act(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """An action from a normal distribution, cut to [-1, 1], and its entropy up to a constant."""
        mean, spread = self.actor(state.detach()).chunk(2, 1)
        spread = 0.1 + 0.9 * spread.sigmoid()
        action = mean.tanh() + spread * torch.randn(spread.shape).to(state.device)  # drawn on the CPU, like z
        cut = action.clamp(-1, 1)
        return action + (cut - action).detach(), spread.log().sum(1)  # the gradient passes the cut

    def loss(self, states: Tensor, entropy: Tensor, rewards: Tensor) -> dict[str, Tensor]:
        """`states` is s_0 to s_H; the others are (H, B), for the step from each state to the next."""
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.critic.parameters(), strict=True):
                slow.lerp_(fast, 0.02)
        discounts = torch.full_like(rewards, self.args.gamma)
        returns = lambda_returns(rewards, discounts, self.target(states[1:])[..., 0], self.args.gae_lambda)
        weights = F.pad(discounts[:-1], (0, 0, 1, 0), value=1).cumprod(0)  # gamma to the power t
        targets = returns.detach()
        scale = self.return_range(targets.quantile(0.95) - targets.quantile(0.05)).clamp(min=1)
        return {
            "actor": -(weights * returns / scale).mean(),
            "entropy": -self.args.ent_coef * (weights * entropy).mean(),
            "critic": (weights * (self.critic(states[:-1].detach())[..., 0] - targets).square()).mean() / 2,
        }


def explorer_args(args: Args) -> Args:
    """The settings of the explorer's actor-critic, which may look further ahead than the task's."""
    gamma = args.gamma if args.explorer_gamma is None else args.explorer_gamma
    gae_lambda = args.gae_lambda if args.explorer_lambda is None else args.explorer_lambda
    return replace(args, gamma=gamma, gae_lambda=gae_lambda)


class Agent(nn.Module):
    """The world model, the task's actor-critic and, for FOCUS and APT, the explorer's."""

    def __init__(self, args: Args, shapes: Shapes) -> None:
        super().__init__()
        self.args, self.shapes = args, shapes
        self.model = WorldModel(args, shapes)
        self.task = ActorCritic(args, shapes.action)
        self.explorer = ActorCritic(explorer_args(args), shapes.action) if args.method in ("focus", "apt") else None
        self.reward_mean, self.reward_std = Moving(), Moving()

    @property
    def device(self) -> torch.device:
        return self.reward_mean.average.device

    def imagine(self, pair: ActorCritic, starts: Tensor) -> tuple[Tensor, Tensor]:
        """States (H + 1, B, z + h), whose gradient leads back to the actor, and its entropies (H, B)."""
        states, entropies = [starts], []
        for _ in range(self.args.horizon):
            action, entropy = pair.act(states[-1])
            states.append(self.model.rssm(states[-1], action)[0])
            entropies.append(entropy)
        return torch.stack(states), torch.stack(entropies)

    def exploration_reward(self, states: Tensor) -> Tensor:
        """r_expl of imagined states (H + 1, B, z + h), all of which are the particles."""
        particles = states.flatten(0, 1)
        if not self.args.reward_gradient:
            particles = particles.detach()
        if self.args.method == "apt":  # the same estimator, on all of h as if it were one object
            objects = particles[:, None, -self.model.rssm.sizes.hidden :]
        elif self.args.mask_particles:
            objects = self.model.decoder.sampled_masks(particles)[:, 1:]
        else:
            objects = self.model.decoder.extract(particles)[:, 1:]
        return object_entropy(objects, self.args.neighbours).view(states.shape[:2])[1:]

    def behaviour_loss(self, pair: ActorCritic, starts: Tensor) -> dict[str, Tensor]:
        states, entropy = self.imagine(pair, starts)
        if pair is self.explorer:
            rewards = self.exploration_reward(states)
            mean = self.reward_mean(rewards.detach().mean())
            std = self.reward_std(rewards.detach().std(correction=0))
            rewards = (rewards - mean) / (std + 1e-8)
        else:
            rewards = self.model.reward_head(states[1:])[..., 0]
        return pair.loss(states, entropy, rewards)


# ---------------------------------------------------------------------------------------------------------- Algorithm 1

Episode = dict[str, np.ndarray]  # each of `Robot.look`'s fields, with `action`, `reward` and `first`, for each frame


class Player:
    """A policy for one episode, which carries the model's state from frame to frame. With no pair it acts at random."""

    def __init__(self, agent: Agent, pair: ActorCritic | None) -> None:
        self.agent, self.pair = agent, pair
        self.state = torch.zeros(1, agent.model.rssm.state_size, device=agent.device)
        self.action = torch.zeros(1, agent.shapes.action, device=agent.device)

    @torch.inference_mode()
    def __call__(self, frame: np.ndarray, q: np.ndarray) -> np.ndarray:
        if self.pair is None:
            return (2 * torch.rand(self.agent.shapes.action) - 1).numpy()
        model, device = self.agent.model, self.agent.device
        image = to_images(torch.from_numpy(frame[None]).to(device)) - 0.5
        embedding = model.encode(image, torch.from_numpy(q[None]).to(device))
        self.state, _ = model.rssm(self.state, self.action, embedding)
        self.action, _ = self.pair.act(self.state)
        return self.action[0].cpu().numpy()


class Replay:
    """One stream of compressed steps. Windows run across episodes, so that short ones are not lost."""

    def __init__(self, shapes: Shapes, capacity: int) -> None:
        self.capacity = capacity
        self.steps: list[bytes] = []
        self.layout = np.dtype(  # a frame with what led to it
            [
                ("frame", np.uint8, (FRAME, FRAME, 3)),
                ("masks", np.uint8, (FRAME, FRAME)),
                ("q", np.float32, (shapes.q,)),
                ("action", np.float32, (shapes.action,)),
                ("reward", np.float32),
                ("first", bool),
            ]
        )

    def add(self, episode: Episode) -> None:
        steps = np.zeros(len(episode["frame"]), self.layout)
        for name in self.layout.names or ():
            steps[name] = episode[name]
        self.steps += [zlib.compress(step.tobytes(), 1) for step in steps]
        del self.steps[: -self.capacity]

    def sample(self, size: int, length: int, device: torch.device) -> dict[str, Tensor]:
        """Windows, each field as (length, size, ...)."""
        starts = torch.randint(len(self.steps) - length + 1, (size,)).tolist()
        packed = [self.steps[start + t] for t in range(length) for start in starts]
        steps = np.frombuffer(b"".join(map(zlib.decompress, packed)), self.layout).reshape(length, size)
        return {name: torch.from_numpy(steps[name].copy()).to(device) for name in self.layout.names or ()}

    def state_dict(self) -> dict[str, Any]:
        data = np.frombuffer(bytearray().join(self.steps), np.uint8)
        return {"data": torch.from_numpy(data), "sizes": list(map(len, self.steps))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = list(map(io.BytesIO(state["data"].numpy()).read, state["sizes"]))


class Learner:
    """One optimiser for the world model and the actor-critics, and the losses that it has seen since last asked."""

    def __init__(self, args: Args, agent: Agent) -> None:
        self.args, self.agent = args, agent
        self.pairs = {"task": agent.task}
        if agent.explorer:
            self.pairs["explorer"] = agent.explorer
        groups: list[dict[str, Any]] = [{"params": agent.model.parameters(), "weight_decay": 1e-6 / args.learning_rate}]
        groups += [{"params": x.parameters(), "lr": args.policy_lr, "weight_decay": 0} for x in self.pairs.values()]
        self.optimizer = torch.optim.AdamW(groups, args.learning_rate, eps=1e-5, fused=True)
        self.history: dict[str, list[Tensor]] = {}

    def update(self, batch: dict[str, Tensor], learning: list[str]) -> None:
        """The model learns from the batch, and the named actor-critics by imagining on from its states."""
        terms, states = self.agent.model.loss(batch)
        self.step("model", self.agent.model, terms)
        starts = states[torch.randperm(len(states))[: self.args.num_starts]]
        self.agent.model.requires_grad_(False)  # the actors' gradients pass through the model, and leave it as it is
        for name in learning:
            self.step(name, self.pairs[name], self.agent.behaviour_loss(self.pairs[name], starts))
        self.agent.model.requires_grad_(True)

    def step(self, name: str, module: nn.Module, terms: dict[str, Tensor]) -> None:
        self.optimizer.zero_grad()  # the other modules have no gradient, so the step leaves them alone
        torch.stack(list(terms.values())).sum().backward()
        terms["grad_norm"] = nn.utils.clip_grad_norm_(module.parameters(), self.args.max_grad_norm)
        self.optimizer.step()
        for term, value in terms.items():
            self.history.setdefault(f"losses/{name}_{term}", []).append(value.detach())

    def mean_losses(self) -> dict[str, float]:
        history, self.history = self.history, {}
        return {tag: torch.stack(values).mean().item() for tag, values in history.items()}


def pretraining_steps(args: Args) -> int:
    return 0 if args.method == "scratch" else round(args.pretrain_share * args.total_timesteps)


def warming_up(args: Args, step: int) -> bool:
    return step < args.warmup_share * args.total_timesteps


def pairs_learning(args: Args, agent: Agent, step: int) -> list[str]:
    if warming_up(args, step):
        return []
    if step >= pretraining_steps(args):
        return ["task"]
    names = ["explorer"] if agent.explorer else []
    return [*names, "task"] if step >= (1 - args.task_share) * args.total_timesteps else names


def train(args: Args) -> dict[str, Any]:
    """Train, resume or (with --eval-only) just evaluate the run that `parse_args` described. Returns its result."""
    device, earlier = pick_device(args.device), earlier_run(args)
    if earlier and earlier["kind"] == "result" and not args.eval_only:
        print(f"{args.run_dir} is finished. To evaluate it again, add --eval-only.")
        return earlier
    with contextlib.closing(make_robot(args)) as robot:
        torch.manual_seed(args.seed)
        agent = Agent(args, robot.shapes).to(device)
        if args.eval_only:
            return evaluate_checkpoint(args, agent, robot)
        if args.preset == "paper" and device.type == "cpu":
            print("The paper preset needs a GPU. On a CPU, use --preset quick.", flush=True)
        learner, replay = Learner(args, agent), Replay(robot.shapes, args.buffer_size)
        with Run(args, args.total_timesteps, earlier, agent=agent, optimizer=learner.optimizer, replay=replay) as run:
            while run.step < run.total:
                play_and_learn(run, learner, replay, robot)
        return write_findings(run, agent, robot)


def play_and_learn(run: "Run", learner: Learner, replay: Replay, robot: "Robot") -> None:
    """One episode, and the updates that its steps are due."""
    args, agent = run.args, learner.agent
    pretraining = pretraining_steps(args)
    exploring = run.step < pretraining
    phase_start, phase_end = (0, pretraining) if exploring else (pretraining, run.total)

    # Act and remember (lines 6-8, 23-25).
    pair = agent.explorer if exploring else agent.task
    untrained = run.step < args.learning_starts or warming_up(args, run.step)
    player = Player(agent, None if untrained else pair)
    episode = robot.play(player, seed=args.seed + (run.step << 64), most_steps=phase_end - run.step)
    replay.add(episode)
    step = run.step + len(episode["frame"]) - 1

    # Learn, once the replay holds enough (lines 9-13, 26-29).
    if step - phase_start >= args.learning_starts:
        for _ in range(step // args.train_frequency - run.step // args.train_frequency):
            batch = replay.sample(args.batch_size, args.batch_length, agent.device)
            learner.update(batch, pairs_learning(args, agent, run.step))

    # Hand over from pre-training to fine-tuning (lines 15-20).
    if step == pretraining:
        run.kept["pretraining"] = {"steps": step, **score_pretraining(args, agent, robot)}
    if step == phase_end:
        replay.steps.clear()
    record(run, learner, robot, step, measure(episode))


# ======================================================================================================================
# Nothing below is needed to understand the method: it runs the simulator, evaluates, keeps files and reads flags.
# ======================================================================================================================

SCRIPT = Path(__file__).stem
FORMAT = 1  # numbers the layout of every file written here
CODE = hashlib.sha256(Path(__file__).read_text(encoding="utf-8").encode()).hexdigest()[:8]  # tells edits apart

# -------------------------------------------------------------------------------------------------------- The simulator

MOST_OBJECTS = 32
LONGEST_EPISODE = 10_000  # steps, for a task that sets no limit


def import_mujoco() -> Any:
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # needs no display
    os.environ.setdefault("LP_NUM_THREADS", "0")  # without a GPU, frames this small are drawn fastest in one thread
    if importlib.util.find_spec("mujoco") is None:
        raise SystemExit('focus_continuous.py needs MuJoCo: pip install ".[robot]"')
    with opengl_errors():
        import mujoco
    return mujoco


@contextlib.contextmanager
def opengl_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a missing driver shows up as almost any error
        raise SystemExit(
            f"MuJoCo cannot draw with MUJOCO_GL={os.environ.get('MUJOCO_GL', '')} ({' '.join(str(error).split())}): "
            "install Mesa's EGL (on Debian, libegl1 and libgl1-mesa-dri), or OSMesa and set MUJOCO_GL=osmesa"
        ) from None


def make_task(env_id: str) -> gym.Env:
    mujoco = import_mujoco()
    if env_id.startswith("gymnasium_robotics:"):
        if importlib.util.find_spec("gymnasium_robotics") is None:
            raise SystemExit(f'{env_id} needs Gymnasium-Robotics: pip install ".[robot]"')
        with contextlib.redirect_stderr(io.StringIO()):  # it prints a notice about tasks that we do not use
            importlib.import_module("gymnasium_robotics")
    sys.path.append(os.getcwd())  # for the module of module:Id
    try:
        env = gym.make(env_id)
    except (gym.error.Error, ImportError, ValueError) as error:
        raise SystemExit(f"cannot make {env_id}: {' '.join(str(error).split())}") from None
    finally:
        sys.path.remove(os.getcwd())
    if not isinstance(getattr(env.unwrapped, "model", None), mujoco.MjModel):
        raise SystemExit(f"{env_id} is not a MuJoCo task: for games, use focus_dreamer.py")
    space = env.action_space
    if not (isinstance(space, gym.spaces.Box) and space.is_bounded() and len(space.shape) == 1):
        raise SystemExit(f"{env_id} must take a vector of actions with bounds, not {space}")
    return env


def make_robot(args: Args) -> "Robot":
    env = make_task(args.env_id)
    return FetchPush(args, env) if args.env_id == FETCH_PUSH else Robot(args, env)


class Robot:
    """A Gymnasium task in MuJoCo, as the agent meets it. Whatever can move and is no object counts as the robot."""

    def __init__(self, args: Args, env: gym.Env) -> None:
        self.mujoco, self.env = import_mujoco(), env
        self.task = typing.cast(Any, env.unwrapped)
        self.space = typing.cast(Any, env.action_space)
        self.model, self.data = self.task.model, self.task.data

        self.names = [name.strip() for name in args.objects.split(",")]
        self.bodies = [self.find("--objects", name, self.model.body, self.model.nbody) for name in self.names]
        if len(set(self.bodies)) < len(self.bodies) or len(self.bodies) > MOST_OBJECTS:
            raise SystemExit(f"--objects {args.objects} must name each body once, and at most {MOST_OBJECTS}")
        self.slot_of_body = np.zeros(self.model.nbody, np.uint8)
        for body in range(self.model.nbody):  # parents come first, and a part of an object belongs to it
            inherited = self.slot_of_body[self.model.body_parentid[body]]
            self.slot_of_body[body] = 1 + self.bodies.index(body) if body in self.bodies else inherited
        self.slot_of_geom = self.slot_of_body[self.model.geom_bodyid]
        self.is_robot = (self.model.body_weldid[self.model.geom_bodyid] != 0) & (self.slot_of_geom == 0)

        self.reset(seed=0)
        self.set_up_camera(args)
        first = self.look()
        self.shapes = Shapes(self.space.shape[0], len(first["q"]), 1 + len(self.bodies))
        if unseen := [name for slot, name in enumerate(self.names, 1) if slot not in first["masks"]]:
            self.close()
            raise SystemExit(f"the camera does not see {unseen[0]}: try another --camera or --camera-distance")
        if not self.shapes.q:
            self.close()
            raise SystemExit(f"--objects {args.objects} leaves no joint to the robot")

    def find(self, option: str, name: str, element: Callable[[int], Any], count: int) -> int:
        names = [element(index).name for index in range(count)]
        if not name or name not in names:
            raise SystemExit(f"{option} {name} is not in the task, which has: {', '.join(filter(None, names))}")
        return names.index(name)

    def set_up_camera(self, args: Args) -> None:
        if args.camera:
            self.camera = self.find("--camera", args.camera, self.model.camera, self.model.ncam)
        else:
            camera = self.camera = self.mujoco.MjvCamera()
            camera.lookat[:] = self.data.xpos[self.bodies].mean(0)
            camera.distance, camera.azimuth, camera.elevation = args.camera_distance, 180, -50
        self.shown = self.mujoco.MjvOption()
        self.shown.sitegroup[:] = 0  # markers, such as a goal's
        self.model.vis.quality.offsamples = 0  # smoothed edges would belong to no mask
        with opengl_errors():
            self.renderer = self.mujoco.Renderer(self.model, FRAME, FRAME)
        for effect in ("SHADOW", "REFLECTION", "SKYBOX"):  # these would take longer than all the rest
            self.renderer.scene.flags[getattr(self.mujoco.mjtRndFlag, f"mjRND_{effect}")] = False

    def reset(self, seed: int) -> None:
        self.observation, _ = self.env.reset(seed=seed)

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        """Actions in [-1, 1] -> the reward, and whether the episode is over."""
        scaled = self.space.low + (action + 1) / 2 * (self.space.high - self.space.low)
        self.observation, reward, terminated, truncated, _ = self.env.step(scaled.astype(self.space.dtype))
        return float(reward), terminated or truncated

    def proprioception(self) -> np.ndarray:
        """The positions and speeds of the robot's joints. An object's would give it away."""
        joints = [self.data.joint(j) for j in np.flatnonzero(self.slot_of_body[self.model.jnt_bodyid] == 0)]
        return np.concatenate([[], *(joint.qpos for joint in joints), *(joint.qvel for joint in joints)])

    def look(self) -> dict[str, Any]:
        """What the agent gets, and the ground truth by which `measure` scores it."""
        self.renderer.update_scene(self.data, self.camera, self.shown)
        self.renderer.disable_segmentation_rendering()
        frame = self.renderer.render()
        self.renderer.enable_segmentation_rendering()
        index, kind = self.renderer.render().transpose(2, 0, 1)
        is_geom = kind == int(self.mujoco.mjtObj.mjOBJ_GEOM)  # NumPy would ask the enum about each pixel in turn
        pairs = self.data.contact.geom[(self.data.contact.geom >= 0).all(1)]  # (contacts, 2)
        return {
            "frame": frame,
            "masks": self.slot_of_geom[index * is_geom] * is_geom,
            "q": self.proprioception().astype(np.float32),
            "contact": (self.is_robot[pairs].any(1) & self.slot_of_geom[pairs].any(1)).any(),
            "position": self.data.xpos[self.bodies],
            "orientation": self.data.xquat[self.bodies],
        }

    def play(
        self, policy: Callable[[np.ndarray, np.ndarray], np.ndarray], seed: int, most_steps: int = LONGEST_EPISODE
    ) -> Episode:
        self.reset(seed)
        no_action = np.zeros(self.shapes.action, np.float32)
        steps: list[dict[str, Any]] = [self.look() | {"action": no_action, "reward": 0.0, "first": True}]
        for _ in range(min(most_steps, LONGEST_EPISODE)):
            action = policy(steps[-1]["frame"], steps[-1]["q"])
            if not np.isfinite(action).all():
                raise SystemExit("an action is not finite: lower --learning-rate. The last good checkpoint is kept")
            reward, done = self.step(action)
            steps.append(self.look() | {"action": action, "reward": reward, "first": False})
            if done:
                break
        return {name: np.stack([step[name] for step in steps]) for name in steps[0]}

    def close(self) -> None:
        self.renderer.close()
        self.env.close()


class FetchPush(Robot):
    """As in the original's tasks, the cube starts nearly in one place, and a fixed goal pays only on success."""

    CUBE = (0.08, 0.0)  # metres from the gripper's start, ahead and to its left
    JITTER = 0.01
    GOAL = (0.08, 0.12)
    UNSEEN = ("mocap", "base_link", "estop_link", "laser_link")  # a marker, and parts behind the table that draw slowly

    def __init__(self, args: Args, env: gym.Env) -> None:
        task: Any = env.unwrapped
        for name in self.UNSEEN:
            its_geoms = task.model.geom_bodyid == task.model.body(f"robot0:{name}").id
            task.model.geom_group[its_geoms] = 5  # a group that is not drawn
        super().__init__(args, env)

    def reset(self, seed: int) -> None:
        self.env.reset(seed=seed)
        start = self.task.initial_gripper_xpos[:2]
        jitter = self.task.np_random.uniform(-self.JITTER, self.JITTER, 2)
        self.data.joint("object0:joint").qpos[:2] = start + self.CUBE + jitter
        self.task.goal[:2] = start + self.GOAL
        self.mujoco.mj_forward(self.model, self.data)
        self.observation = self.task._get_obs()

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        reward, done = super().step(action)
        return reward + 1, done  # 1 while the cube is within 5 cm of the goal, and else 0

    def proprioception(self) -> np.ndarray:
        """The gripper's place and speed, and its fingers', in tenths of a metre."""
        observation = self.observation["observation"]
        place = observation[:3] - self.task.initial_gripper_xpos
        return 10 * np.concatenate([place, observation[9:11], observation[20:]])


# ----------------------------------------------------------------------------------------------------------- Evaluation

MEASURES = ("return", "success_rate", "contact_rate", "positional_displacement", "angular_displacement")
MOVED = 0.02  # metres from its start, beyond which an object counts as moved
FILMED = 5  # episodes in a GIF


def measure(episode: Episode) -> dict[str, float]:
    """The paper's measures of one episode: the share of steps with contact, and the objects' paths in m and rad."""
    turns = (episode["orientation"][1:] * episode["orientation"][:-1]).sum(2)  # the cosines of half their angles
    return {
        "return": float(episode["reward"].sum()),
        "success_rate": float((episode["reward"] > 0).any()),
        "contact_rate": float(episode["contact"][1:].mean()),
        "positional_displacement": float(np.linalg.norm(np.diff(episode["position"], axis=0), axis=2).sum()),
        "angular_displacement": float(2 * np.arccos(np.abs(turns).clip(max=1)).sum()),
    }


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Repeatable, and leaves the training's random numbers untouched. FOCUS draws them all on the CPU."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def predict_masks(agent: Agent, episode: Episode) -> np.ndarray:
    """Each pixel's likeliest slot (T, 64, 64), by a model that watches the episode."""
    steps = {name: torch.from_numpy(episode[name]).to(agent.device) for name in ("frame", "q", "action", "first")}
    embeddings = agent.model.encode(to_images(steps["frame"]) - 0.5, steps["q"])
    states, _ = agent.model.observe(embeddings[:, None], steps["action"][:, None], steps["first"][:, None])
    return torch.cat([agent.model.decoder(some)[0].argmax(1) for some in states[:, 0].split(64)]).cpu().numpy()


def count_overlap(guess: np.ndarray, episode: Episode) -> np.ndarray:
    """Pixels in the intersection and in the union of the masks: a row for unmoved objects, and one for moved."""
    moved = np.linalg.norm(episode["position"] - episode["position"][0], axis=2) > MOVED  # (T, objects)
    slots = 1 + np.arange(moved.shape[1])[:, None, None]
    ours, true = guess[:, None] == slots, episode["masks"][:, None] == slots
    pixels = np.stack([(ours & true).sum((2, 3)), (ours | true).sum((2, 3))], 2)
    return np.stack([pixels[~moved].sum(0), pixels[moved].sum(0)])


def beside_masks(frames: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Each frame, and on its right the same with the predicted objects in colour."""
    colours = np.array([(0, 0, 0), (230, 97, 0), (0, 114, 178), (0, 158, 115), (204, 121, 167)], np.uint8)
    painted = np.where(masks[..., None] > 0, colours[1 + (masks - 1) % (len(colours) - 1)], frames // 2)
    return np.concatenate([frames, painted], 2)


@aside()
def evaluate(
    agent: Agent, pair: ActorCritic | None, robot: Robot, episodes: int, gif: Path | None = None
) -> dict[str, Any]:
    """Play unseen episodes: the means of `measure`, and the IoU of the masks that the model predicts along the way."""
    rows, overlap, reel = [], np.zeros((2, 2)), []
    for number in range(episodes):
        episode = robot.play(Player(agent, pair), hunter_env.EVAL_SEED + number)
        guess = predict_masks(agent, episode)
        rows.append(measure(episode))
        overlap += count_overlap(guess, episode)
        if gif and number < FILMED:
            reel += list(beside_masks(episode["frame"], guess)[: hunter_env.Film.LONGEST])
    if gif:
        hunter_env.save_gif(reel, gif)
    returns = np.array([row["return"] for row in rows])
    ious = [both / either if either else None for both, either in overlap.tolist()]
    return {
        "return_mean": float(returns.mean()),
        "return_se": float(returns.std(ddof=1) / episodes**0.5) if episodes > 1 else None,
        "episodes": episodes,
        **{name: float(np.mean([row[name] for row in rows])) for name in MEASURES[1:]},
        "iou": dict(zip(("unmoved", "moved"), ious, strict=True)),
    }


def score_policy(args: Args, agent: Agent, robot: Robot, name: str, folder: Path) -> dict[str, Any]:
    """Evaluate the "explorer" or the "task" actor in full, and say how it did."""
    gif = folder / "videos" / f"{name}.gif" if args.capture_video else None
    score = evaluate(agent, getattr(agent, name), robot, args.eval_episodes, gif)
    tqdm.write(
        f"{name}: return {score['return_mean']:.2f}, contact on {score['contact_rate']:.1%} of steps; in an episode, "
        f"objects move {score['positional_displacement']:.3f} m and turn {score['angular_displacement']:.2f} rad"
    )
    return score


def score_pretraining(args: Args, agent: Agent, robot: Robot) -> dict[str, Any]:
    scores = {name: score_policy(args, agent, robot, name, Path(args.run_dir)) for name in ("explorer", "task")}
    return {"explorer": scores["explorer"], "eval": {args.env_id: scores["task"]}}


def record(run: "Run", learner: Learner, robot: Robot, step: int, measures: dict[str, float]) -> None:
    """After each episode: keep its measures, evaluate if it is time to, then log and save."""
    args, agent = run.args, learner.agent
    points = hunter_env.Episodes.CURVE_POINTS
    bins = run.kept.setdefault("bins", torch.zeros(points, 1 + len(MEASURES), dtype=torch.float64))
    bins[(step - 1) * points // run.total] += torch.tensor([1, *measures.values()])  # episodes, and summed measures

    scalars = learner.mean_losses() | {f"charts/episodic_{name}": x for name, x in measures.items()}
    due = step == run.total or step // args.eval_every > run.step // args.eval_every
    if due and all(map(math.isfinite, scalars.values())):
        score = evaluate(agent, agent.task, robot, math.ceil(args.eval_episodes / 5))["return_mean"]
        scalars[f"eval/{args.env_id}"] = score
        run.kept.setdefault("eval_curve", []).append([step, score])
    run.advance(step, scalars)


def write_findings(run: "Run", agent: Agent, robot: Robot) -> dict[str, Any]:
    args, bins = run.args, run.kept["bins"].tolist()
    curves: dict[str, list[list[float]]] = {name: [] for name in MEASURES}
    for index, (episodes, *sums) in enumerate(bins):
        for name, total in zip(MEASURES, sums, strict=True):
            if episodes:
                curves[name].append([math.ceil((index + 1) * run.total / len(bins)), float(f"{total / episodes:.4g}")])
    findings = {
        "eval": {args.env_id: score_policy(args, agent, robot, "task", run.folder)},
        "curve": curves.pop("return"),
        "measure_curves": curves,
        "eval_curves": {args.env_id: run.kept["eval_curve"]},
        "pretraining": run.kept.get("pretraining"),
        "mujoco": robot.mujoco.__version__,
    }
    return write_result(run.folder, args, run.total, run.seconds, findings)


def evaluate_checkpoint(args: Args, agent: Agent, robot: Robot) -> dict[str, Any]:
    checkpoint = load(Path(args.run_dir, "checkpoint.pt"), "checkpoint")
    agent.load_state_dict(checkpoint["agent"])
    asked = asdict(replace(args, device="", run_dir="", capture_video=False))  # each question gets a folder of its own
    folder = Path(args.run_dir, "eval", f"step-{checkpoint['step']}__{fingerprint(asked)}")
    scores = {name: score_policy(args, agent, robot, name, folder) for name in ("explorer", "task")}
    findings = {"explorer": scores["explorer"], "eval": {args.env_id: scores["task"]}}
    return write_result(folder, args, checkpoint["step"], checkpoint["seconds"], findings)


# ---------------------------------------------------------------------------------------------------------------- Files


class Run(contextlib.ExitStack):
    """A run's folder while it trains: checkpoints of the `parts` and of `kept`, curves, progress and stop signals."""

    def __init__(self, args: Args, total: int, checkpoint: dict[str, Any] | None, **parts: Any) -> None:
        super().__init__()
        self.args, self.total, self.parts, self.folder = args, total, parts, Path(args.run_dir)
        self.step, self.seconds, self.stop_signal, self.status = 0, 0.0, 0, ""
        self.kept: dict[str, Any] = {}
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
        except filelock.Timeout:
            raise SystemExit(f"another process is training in {self.folder}") from None
        except (NotImplementedError, OSError):
            pass  # some cluster file systems have no locks
        try:
            if checkpoint:
                self.restore(checkpoint)
            self.tracker = self.start_tracking() if args.track else None
            if not checkpoint:
                self.save()
            self.writer = self.enter_context(SummaryWriter(self.folder))
            if not self.step:
                lines = [f"    {name}: {value!r}" for name, value in asdict(args).items()]  # indented: shown as typed
                self.writer.add_text("hyperparameters", "\n".join(lines), 0)
            self.hear_signals()
            print(f"{'Resuming' if self.step else 'Training'} at step {self.step:,} in {self.folder}", flush=True)
            self.bar = self.enter_context(tqdm(total=total, disable=None, bar_format="{percentage:3.0f}% {bar} {desc}"))
        except BaseException:
            self.close()  # let go of the lock and the signals
            raise
        self.began, self.printed = time.monotonic() - self.seconds, -math.inf

    def advance(self, step: int, scalars: dict[str, float]) -> None:
        """Record that training has reached `step`."""
        if broken := [tag for tag, value in scalars.items() if not math.isfinite(value)]:
            raise SystemExit(f"{broken[0]} is not finite: lower --learning-rate. The last good checkpoint is kept")
        due = step == self.total or step // self.args.save_every > self.step // self.args.save_every
        self.step, self.seconds = step, time.monotonic() - self.began
        scalars = scalars | {"charts/SPS": step / self.seconds}
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, step)
        if self.tracker:
            self.tracker.log(scalars | {"global_step": step}, step=step)
        try:
            self.show_progress(scalars)
        except OSError:  # nobody reads it any more, as after `| head`: stop as SIGPIPE would, but save
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            self.stop_signal = self.stop_signal or 13
        stop = self.stop_signal
        if due or stop:
            self.writer.flush()
            self.save()
        if stop:
            with contextlib.suppress(OSError):
                tqdm.write(f"Stopped and saved at step {step:,}. The same command resumes.", sys.stderr)
            raise SystemExit(128 + stop)

    def show_progress(self, scalars: dict[str, float]) -> None:
        if (mean := scalars.get("charts/episodic_return")) is not None:
            self.status = f"return {mean:{hunter_env.number_style([mean])}}, "
        speed = self.step / self.seconds
        left = tqdm.format_interval((self.total - self.step) / speed)
        self.bar.desc = f"step {self.step:,} of {self.total:,}: {self.status}{speed:,.0f} steps/s, {left} left"
        self.bar.update(self.step - self.bar.n)
        if self.bar.disable and (self.step == self.total or self.seconds > self.printed + 15):  # not a terminal
            print(self.bar.desc, flush=True)
            self.printed = self.seconds

    def hear_signals(self) -> None:
        """A signal is only noted: `advance` acts on it, when the state is whole. A second Ctrl-C does not wait."""

        def note(number: int, _frame: Any) -> None:
            self.stop_signal = number
            if number == signal.SIGINT:
                signal.signal(number, signal.SIG_DFL)
                with contextlib.suppress(OSError):
                    os.write(2, b"\nSaving after this update. Ctrl-C again quits without that.\n")

        if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
            for number in hunter_env.STOP_SIGNALS:
                under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self.callback(signal.signal, number, signal.signal(number, note))

    def start_tracking(self) -> Any:
        """A resumed run goes on in the same Weights & Biases run."""
        import wandb

        try:
            tracker = wandb.init(
                project=self.args.wandb_project_name,
                entity=self.args.wandb_entity,
                name=self.folder.name,
                config=asdict(self.args),
                dir=self.folder,
                id=self.kept.get("wandb_id"),
                resume="allow",
            )
        except wandb.Error as error:
            raise SystemExit(f"--track: Weights & Biases did not start: {' '.join(str(error).split())}") from None
        self.kept["wandb_id"] = tracker.id
        return self.enter_context(tracker)

    def logs(self) -> list[Path]:
        return [*self.folder.glob("events.out.tfevents.*"), *self.folder.glob("stats.jsonl")]

    def save(self) -> None:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"step": self.step, "seconds": self.seconds, "kept": self.kept, "rng": torch.get_rng_state()}
        state["logs"] = {log.name: log.stat().st_size for log in self.logs()}
        store(self.folder / "checkpoint.pt", "checkpoint", self.args, state)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        for name, part in self.parts.items():
            part.load_state_dict(checkpoint[name])
        self.step, self.seconds, self.kept = checkpoint["step"], checkpoint["seconds"], checkpoint["kept"]
        torch.set_rng_state(checkpoint["rng"])
        for log in self.logs():  # forget what was logged after the checkpoint, so that no step shows twice
            os.truncate(log, min(log.stat().st_size, checkpoint["logs"].get(log.name, 0)))


def stored_args(contents: dict[str, Any]) -> Args:
    """The settings in a file. A flag that is newer than the file takes its default."""
    known = vars(Args())
    if gone := [f"{flag(name)} {value}" for name, value in contents["args"].items() if name not in known]:
        hunter_env.warn(f"The run was made with {', '.join(gone)}, which {SCRIPT}.py no longer has: it is ignored.")
    return Args(**{name: value for name, value in contents["args"].items() if name in known})


def earlier_run(args: Args) -> dict[str, Any] | None:
    """The result, or failing that the checkpoint, already in the run's folder. Its training settings must be ours."""
    for path in (Path(args.run_dir, "result.json"), Path(args.run_dir, "checkpoint.pt")):
        if path.exists():
            earlier = load(path, path.stem)
            theirs = changes(stored_args(earlier), args)
            if theirs := {name: old for name, old in theirs.items() if not has_moved(args, name, old)}:
                were = ", ".join(f"{flag(name)} {old} (not {getattr(args, name)})" for name, old in theirs.items())
                raise SystemExit(f"{args.run_dir} holds a run with {were}: keep that, or choose another --run-dir")
            if earlier.get("code", CODE) != CODE:
                hunter_env.warn(
                    f"{SCRIPT}.py has changed since it trained {args.run_dir}. "
                    "To train the new code from the start, name a new run with --exp-name (or another --run-dir)."
                )
            return earlier
    return None


def has_moved(args: Args, name: str, old: Any) -> bool:
    """Whether a flag gives the new place of a file from which the run began."""
    new = getattr(args, name)
    if not (isinstance(old, str) and isinstance(new, str) and Path(new).exists()):
        return False
    if name in ("detector", "frames"):  # their contents are compared with the checkpoint's when they are read
        return Path(args.run_dir, "checkpoint.pt").exists()
    return name in ("pretrained", "init_from") and not Path(old).exists()


def write_result(folder: Path, args: Args, steps: int, seconds: float, findings: dict[str, Any]) -> dict[str, Any]:
    packages = ("torch", "numpy", "scikit-learn", "gymnasium", "crafter")
    device = pick_device(args.device)
    versions = {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in packages}
    hardware = {"cpu": cpu_name(), "threads": torch.get_num_threads()}
    hardware["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    about = {"steps": steps, "steps_per_second": steps and steps / seconds, "versions": versions, "hardware": hardware}
    defaults = {name: x for name, x in asdict(Args()).items() if not name.startswith(Args.FREE)}  # for the report
    store(folder / "result.json", "result", args, about | findings | {"defaults": defaults})
    print(f"Wrote {folder / 'result.json'}")
    return load(folder / "result.json", "result")


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.processor() or platform.machine()


def store(path: Path, kind: str, args: Args, contents: dict[str, Any]) -> None:
    """Write a file whole or not at all."""
    contents = {"format": FORMAT, "kind": kind, "script": SCRIPT, "code": CODE, "args": asdict(args), **contents}
    buffer, draft = io.BytesIO(), path.with_name(f".{path.name}.tmp")
    if path.suffix == ".json":  # indented, but with each list on one line
        buffer.write(re.sub(r"\n +(?=[-\d\[\]])", "", json.dumps(contents, indent=1) + "\n").encode())
    else:
        torch.save(contents, buffer)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as file:
            file.write(buffer.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise SystemExit(f"cannot write {path}: {error.strerror}. Any earlier version is whole") from None


def load(path: Path, kind: str) -> dict[str, Any]:
    if not path.is_file():
        raise SystemExit(f"there is no {kind} file at {path}")
    data = path.read_bytes()
    try:
        if path.suffix == ".json":
            contents = json.loads(data)
        elif zipfile.ZipFile(io.BytesIO(data)).testzip():  # torch.load skips the checksums
            raise zipfile.BadZipFile
        else:
            contents = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        if contents.get("format") > FORMAT:
            raise SystemExit(f"{path} has format {contents['format']}, newer than this script's {FORMAT}: update it")
        found, script, _ = contents["kind"], contents["script"], dict(contents["args"])
    except Exception:  # damage shows up as almost any error
        raise SystemExit(f"{path} is cut short, damaged or not a {kind} file of this project") from None
    if found != kind:
        raise SystemExit(f"{path} is a {found} file, not a {kind} file")
    if kind != "detector" and script != SCRIPT:
        raise SystemExit(f"{path} belongs to {script}.py: use that script, or choose another --run-dir")
    return contents


# ---------------------------------------------------------------------------------------------------------------- Flags

FIRST_PRESETS: dict[str, dict[str, Any]] = {}  # every file of this script has its `preset_values`


def pick_device(name: str) -> torch.device:
    at_hand = []  # best first
    if torch.cuda.is_available():
        at_hand += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    elif torch.cuda.device_count() and name != "cpu":
        hunter_env.warn("There is a GPU, but this torch cannot use it: is its driver too old?")
    if torch.backends.mps.is_available():
        at_hand.append("mps")
    at_hand.append("cpu")
    if name not in ("auto", *at_hand):
        raise SystemExit(f"--device {name} is not available here: choose from auto, {', '.join(at_hand)}")
    return torch.device(at_hand[0] if name == "auto" else name)


def whole_number(words: list[str]) -> int:
    if not float(words[0]).is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(float(words[0]))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def fingerprint(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]


def changes(args: Args, base: Args) -> dict[str, Any]:
    """The training settings in which `args` differs from `base`."""
    return {name: x for name, x in asdict(args).items() if x != getattr(base, name) and not name.startswith(Args.FREE)}


def default_folder(args: Args, base: Args, *words: Any) -> str:
    """Under runs/: the words, any --exp-name, and a hash of the other settings in which `args` differs from `base`."""
    parts = [hunter_env.file_name(str(word)) for word in words]
    if args.exp_name:
        parts.append(hunter_env.distinct_name(args.exp_name))
    if changed := changes(args, replace(base, env_id=args.env_id, seed=args.seed, exp_name=args.exp_name)):
        parts.append(fingerprint(changed))
    return "runs/" + "__".join(parts)


def read_flags(argv: list[str] | None, defaults: Args) -> Args:
    """tyro, and then a check of each number against the `Range` beside its flag."""
    line = " ".join(sys.argv[1:] if argv is None else argv)
    for name, value in re.findall(r"(?i)(?<!\S)--(?:no[-_])?([\w-]+)[ =](true|false|yes|no|on|off|0|1)(?!\S)", line):
        if isinstance(getattr(defaults, name.replace("-", "_"), None), bool):
            raise SystemExit(f"{flag(name)} takes no value such as {value}: write {flag(name)} or {flag('no_' + name)}")
    args = tyro.cli(Args, args=argv, default=defaults)
    if args.track and importlib.util.find_spec("wandb") is None:
        raise SystemExit("--track needs Weights & Biases: pip install wandb")
    for name, annotation in typing.get_type_hints(Args, include_extras=True).items():
        value = getattr(args, name)
        for allowed in getattr(annotation, "__metadata__", ()):
            if isinstance(allowed, Range) and isinstance(value, int | float):
                high_enough = value >= allowed.low if allowed.low_allowed else value > allowed.low
                if not (high_enough and value <= allowed.high):
                    bound = "at least" if allowed.low_allowed else "above"
                    raise SystemExit(
                        f"{flag(name)} {value} must be {bound} {allowed.low}; the limit is {allowed.high:,}"
                    )
    return args


def apply_preset(argv: list[str] | None, preset: Any, values: dict[str, Any]) -> Args:
    """The flags, over a preset with these values."""
    base = Args(preset=preset, preset_values=values, **values)
    args = read_flags(argv, base)
    args.env_id = full_id(args.env_id)
    args.run_dir = args.run_dir or default_folder(args, base, args.env_id, SCRIPT, preset, args.seed)
    return args


def full_id(env_id: str) -> str:
    """Gymnasium knows the Fetch tasks only once their module is named."""
    return f"gymnasium_robotics:{env_id}" if re.fullmatch(r"Fetch\w+-v\d+", env_id) else env_id


def begun_with(folder: str) -> Args | None:
    """The settings of the run in a folder, if it holds one."""
    for path in (Path(folder, "result.json"), Path(folder, "checkpoint.pt")):
        if path.exists():
            return stored_args(load(path, path.stem))
    return None


def continues(args: Args) -> bool:
    """Whether the run's folder holds a run with these settings."""
    stored = begun_with(args.run_dir)
    return stored is not None and all(has_moved(args, name, old) for name, old in changes(stored, args).items())


def keep_begun_preset(argv: list[str] | None, today: Args) -> Args:
    """`today`, unless the same command began a run when its preset had other values: then that run's settings."""
    stored = begun_with(today.run_dir)
    for values in (stored.preset_values if stored else None, FIRST_PRESETS.get(today.preset)):
        if values is None or values == today.preset_values or not values.keys() <= vars(today).keys():
            continue
        args = apply_preset(argv, today.preset, values)
        if changes(args, today) and continues(args) and not continues(today):
            kept = ", ".join(f"{flag(name)} {old}" for name, old in changes(args, today).items())
            hunter_env.warn(
                f"--preset {args.preset} has changed since {args.run_dir} began, and that run keeps {kept}. "
                "For today's values, name a new run with --exp-name (or another --run-dir)."
            )
            return args
    return today


def parse_args(argv: list[str] | None = None) -> Args:
    """Flags override the preset or, with --eval-only, the checkpoint's settings."""
    preset = read_flags(argv, Args()).preset
    args = keep_begun_preset(argv, apply_preset(argv, preset, PRESETS[preset]))
    if args.eval_only:
        saved = stored_args(load(Path(args.run_dir, "checkpoint.pt"), "checkpoint"))
        args = read_flags(argv, replace(saved, run_dir=args.run_dir, device="auto", capture_video=False, track=False))
        args.env_id = full_id(args.env_id)

    if args.batch_length < 2 or args.batch_size * args.batch_length > 16_384:
        raise SystemExit("--batch-length must be 2 or more, and a batch at most 16,384 steps")
    if (particles := min(args.num_starts, args.batch_size * args.batch_length) * (args.horizon + 1)) > 32_768:
        raise SystemExit(f"--num-starts and --horizon make {particles:,} imagined states; the limit is 32,768")
    for name in ("learning_starts", "buffer_size"):
        if getattr(args, name) < args.batch_length:
            raise SystemExit(f"{flag(name)} {getattr(args, name)} is less than --batch-length {args.batch_length}")
    if args.method != "scratch" and args.warmup_share > args.pretrain_share:
        raise SystemExit(f"--warmup-share {args.warmup_share} cannot exceed --pretrain-share {args.pretrain_share}")
    pretraining = pretraining_steps(args)
    if (shortest := min(filter(None, (pretraining, args.total_timesteps - pretraining)))) < args.learning_starts:
        raise SystemExit(
            f"--total-timesteps leaves a phase of {shortest} steps, below --learning-starts {args.learning_starts}"
        )
    return args


def main(argv: list[str] | None = None) -> None:
    if platform.libc_ver()[0] == "glibc":  # reuse freed memory: faulting large tensors back in is slow
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
    try:
        train(parse_args(argv))
    except (hunter_env.GameError, OSError) as error:
        if hasattr(error, "__notes__"):  # raised by the game's own code, whose author needs the traceback
            raise
        raise SystemExit(str(error)) from None
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("allocate memory|out of memory|bad_alloc", str(error)):
            raise
        raise SystemExit("Out of memory: ask for smaller batches, or for fewer frames or envs.") from None
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. The same command resumes from the last checkpoint.") from None


if __name__ == "__main__":
    main()
