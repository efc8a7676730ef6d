"""FOCUS (Ferraro et al. 2025) with a robot arm: continuous actions, proprioception and masks from MuJoCo.

    python focus_continuous.py --preset quick                  # FetchPush: explore, then push the cube to a goal
    python focus_continuous.py --preset quick --method apt     # a baseline: explore by the whole state's entropy
    python focus_continuous.py --pretrained DIR/pretrained.pt --goal right
    python focus_continuous.py --preset quick --env-id Pusher-v5 --objects object --camera-distance 2

From Algorithm 1 to the code (docs/focus.md says what differs from the original, and why):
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
import io
import itertools
import json
import math
import os
import platform
import re
import sys
import threading
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import filelock
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tyro.constructors import PrimitiveConstructorSpec

import hunter_env

# ------------------------------------------------------------------------------------------------------------- Settings


def read_by(read: Callable[[str], Any], metavar: str) -> Any:
    return PrimitiveConstructorSpec(1, metavar, lambda words: read(words[0]), lambda _: True, lambda x: [str(x)])


def within(kind: type, low: float, high: float = 2**31 - 1) -> Any:
    """Lets a flag's type check its range. A whole number may be written 1e6."""

    def read(word: str) -> Any:
        if not low <= float(word) <= high or kind(float(word)) != float(word):
            raise ValueError(f"{word} is no {kind.__name__} from {low} to {high:,}")
        return kind(float(word))

    return read_by(read, kind.__name__.upper())


Count = Annotated[int, within(int, 1)]
Positive = Annotated[float, within(float, 1e-30)]
Weight = Annotated[float, within(float, 0)]
Share = Annotated[float, within(float, 0, 1)]
File = Annotated[str, read_by(os.path.expanduser, "PATH")]
Record = dict[str, Any]  # the contents of a file, or a part of them


@dataclass
class Settings:
    """What shapes training. A run is named, stored and compared by these."""

    method: Literal["focus", "apt", "random", "scratch"] = "focus"  # how it explores; scratch only learns the task
    model: Literal["paper", "small"] = "paper"  # the original's sizes, or those for a CPU

    env_id: str = "gymnasium_robotics:FetchPush-v4"  # or module:Id, for any Gymnasium task in MuJoCo
    objects: str = "object0"  # the bodies that get a slot each, with commas between them
    rim: bool = False  # in FetchPush, an unseen rim keeps the cube on the table
    goal: Literal["left", "ahead", "right", "behind"] = "left"  # in FetchPush, the side of the cube on which it lies
    camera: str = ""  # one of the task's own cameras; by default, one that looks down at the objects
    camera_distance: Positive = 0.75  # from that camera to the objects, in metres
    preset: Literal["paper", "quick"] = "paper"  # the paper's settings or the laptop recipe; other flags override it
    seed: Annotated[int, within(int, 0)] = 1  # seeds the weights, the episodes and the actions
    exp_name: str = ""  # a name of your own, for the run's folder and its row in the report
    pretrained: File | None = None  # only fine-tune, from a run's pretrained.pt and with that run's settings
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
    explorer_gamma: Annotated[float | None, within(float, 0, 1)] = None  # the explorer's own; by default, --gamma
    explorer_lambda: Annotated[float | None, within(float, 0, 1)] = None  # the explorer's own; by default, --gae-lambda
    ent_coef: Weight = 0.0  # weight of the entropy bonus
    proprioception_coef: Weight = 1.0  # weight of its loss
    max_grad_norm: Positive = 100.0  # gradients are clipped to this norm


@dataclass
class Args(Settings):
    """Train FOCUS on a MuJoCo task. Without --preset, the settings are the original's. The same command resumes."""

    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto takes a GPU with CUDA that works, or else the CPU
    run_dir: File = ""  # the run's folder; by default under runs/, named after the settings
    trust_code: bool = False  # go on with a run although this script or its game has changed since it began
    track: bool = False  # log to Weights & Biases too (pip install wandb)
    wandb_project_name: str = "ocarl"  # its project there
    wandb_entity: str | None = None  # and its team
    save_every: Count = 10_000  # steps between checkpoints, beside the one every 20 seconds
    eval_every: Count = 50_000  # steps between evaluations during training, which play a fifth of --eval-episodes
    eval_episodes: Annotated[int, within(int, 1, 100_000)] = 100  # at the end of each phase
    eval_max_steps: Count = 20_000  # a longer episode stops the run
    eval_only: bool = False  # evaluate the checkpoint in --run-dir, with its own settings, into its eval/ folder
    capture_video: bool = False  # save GIFs of the explorer and of the final policy under videos/
    preset_values: tyro.conf.Suppress[Record | None] = None  # not a flag: the preset as it was when the run began


PRESETS: dict[str, Record] = {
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

Robot = Any  # the simulator, from ocarl_games/robot.py
Episode = dict[str, np.ndarray]  # its frames, masks and q, with the action and the reward that led to each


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

    def state_dict(self) -> Record:
        data = np.frombuffer(bytearray().join(self.steps), np.uint8)
        return {"data": torch.from_numpy(data), "sizes": list(map(len, self.steps))}

    def load_state_dict(self, state: Record) -> None:
        self.steps = list(map(io.BytesIO(state["data"].numpy()).read, state["sizes"]))


class Learner:
    """One optimiser for the world model and the actor-critics, and the losses that it has seen since last asked."""

    def __init__(self, args: Args, agent: Agent) -> None:
        self.args, self.agent = args, agent
        self.pairs = {"task": agent.task}
        if agent.explorer:
            self.pairs["explorer"] = agent.explorer
        groups: list[Record] = [{"params": agent.model.parameters(), "weight_decay": 1e-6 / args.learning_rate}]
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


def train(args: Args) -> Record:
    """Train, resume or (with --eval-only) just evaluate the run that `parse_args` described. Returns its result."""
    with contextlib.closing(hunter_env.make_robot(args)) as robot:
        agent, identity = prepare(args, robot)
        if result := result_without_training(args, agent, identity, robot):
            return result
        learner, replay = Learner(args, agent), Replay(agent.shapes, args.buffer_size)
        parts = {"agent": agent, "optimizer": learner.optimizer, "replay": replay}
        with open_run(args, identity, args.total_timesteps, parts) as run:
            while run.step < run.total:
                play_and_learn(run, learner, replay, robot)
            return conclude(run, agent, robot)


def play_and_learn(run: "Run", learner: Learner, replay: Replay, robot: Robot) -> None:
    """One episode, and the updates that its steps are due."""
    args, agent = run.args, learner.agent
    pretraining = pretraining_steps(args)
    exploring = run.step < pretraining
    phase_start, phase_end = (0, pretraining) if exploring else (pretraining, run.total)

    # Act and remember (lines 6-8, 23-25).
    pair = agent.explorer if exploring else agent.task
    untrained = not args.pretrained and (run.step < args.learning_starts or warming_up(args, run.step))
    player = Player(agent, None if untrained else pair)
    episode, is_whole = robot.play(player, seed=args.seed + (run.step << 64), most_steps=phase_end - run.step)
    replay.add(episode)
    step = run.step + len(episode["frame"]) - 1

    # Learn, once the replay holds enough (lines 9-13, 26-29).
    if step - phase_start >= args.learning_starts:
        for _ in range(step // args.train_frequency - run.step // args.train_frequency):
            batch = replay.sample(args.batch_size, args.batch_length, agent.device)
            learner.update(batch, pairs_learning(args, agent, run.step))

    # Hand over from pre-training to fine-tuning (lines 15-20).
    if step == pretraining:
        store(run.folder / "pretrained.pt", "pretrained", args, run.identity | {"agent": agent.state_dict()})
        run.kept["pretraining"] = {"steps": step, **score_both(args, agent, robot, run.folder)}
    if step == phase_end:
        replay.steps.clear()
    record(run, learner, robot, step, robot.measure(episode) if is_whole else {})


# ======================================================================================================================
# Nothing below is needed to understand the method: it evaluates, keeps files and reads flags.
# ======================================================================================================================

SCRIPT = Path(__file__).stem
FORMAT = 1  # numbers the layout of every file written here
CODE = hunter_env.code_id(__file__)
SAVE_SECONDS = 20  # stopping is killing, so checkpoints are frequent

# -------------------------------------------------------------------------------------------------- Around the training


def prepare(args: Args, robot: Robot) -> tuple[Agent, Record]:
    """A new agent or the one from --pretrained (line 19), and the run's identity."""
    source = load_pretrained(args) if is_to_be_read(args, "pretrained", args.pretrained) else {}
    identity = admit(args, {"code": CODE, "game_code": robot.code} | (ancestry(source) if source else {}))
    torch.manual_seed(args.seed)
    agent = Agent(args, Shapes(*robot.shapes))
    if source:
        agent.load_state_dict(source["agent"])
    return agent.to(pick_device(args.device)), identity


def load_pretrained(args: Args) -> Record:
    source = load(Path(args.pretrained or ""), "pretrained")
    then = stored_args(source)
    for name, old in changes(then, args).items():
        if name in ("method", "model", "env_id", "objects"):
            raise SystemExit(f"{args.pretrained} was trained with {flag(name)} {old}: keep that")
    return source | {"step": pretraining_steps(then)}


def may_differ(args: Args, name: str, old: Any) -> bool:
    """Whether a setting may differ from a begun run's. A file may move, since it is known by its contents."""
    return name == "pretrained" and bool(old and args.pretrained)


def ancestry(source: Record) -> Record:
    """What a run records of the weights that it starts from. Sources that differ in the seed alone share `settings`."""
    args, earlier = stored_args(source), source.get("started_from") or {"tasks": []}
    settings = {name: x for name, x in changes(args, Args()).items() if name not in ("seed", "init_from", "pretrained")}
    codes = [hunter_env.version(source.get(name)) for name in ("code", "game_code")]
    origin = {"env_id": args.env_id, "steps": source["step"], "tasks": [*earlier.get("tasks", [None]), args.env_id]}
    origin["settings"] = hunter_env.fingerprint([settings, codes, earlier.get("settings")])
    return {"source_id": weights_id(source["agent"]), "started_from": origin}


def is_to_be_read(args: Args, name: str, path: str | Path | None) -> bool:
    """Whether a flag's file must be read. A run does without the one that it began with, in evaluation or if gone."""
    earlier = earlier_run(args)
    is_as_before = bool(earlier) and earlier["args"].get(name) == getattr(args, name)
    return path is not None and not (is_as_before and (args.eval_only or not Path(path).exists()))


def result_without_training(args: Args, agent: Agent, identity: Record, robot: Robot) -> Record:
    """The result of --eval-only or of a finished run. Nothing if there is training to do."""
    earlier = earlier_run(args)
    if args.eval_only:
        agent.load_state_dict(earlier["agent"])
        findings = identity | {"weights_id": weights_id(earlier["agent"])}
        asked = asdict(replace(args, device="", run_dir="", capture_video=False))
        folder = Path(args.run_dir, "eval", f"step-{earlier['step']}__{hunter_env.fingerprint([asked, findings])}")
        findings |= score_both(args, agent, robot, folder)
        return write_result(folder, args, earlier["step"], earlier["seconds"], findings)
    if earlier.get("kind") == "result":
        print(f"{args.run_dir} is finished. To evaluate it again, add --eval-only.")
        return earlier
    if args.preset == "paper" and pick_device(args.device).type == "cpu":
        print("The paper preset takes hours or days on a CPU. For minutes, use --preset quick.", flush=True)
    return {}


# ----------------------------------------------------------------------------------------------------------- Evaluation

FILMED = 5  # episodes in a GIF


@contextlib.contextmanager
def aside(seed: int) -> Iterator[None]:
    """Repeatable, and leaves the training's random numbers untouched. FOCUS draws them all on the CPU."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def predict_masks(agent: Agent, episode: Episode) -> np.ndarray:
    """Each pixel's likeliest slot (T, 64, 64), by a model that watches the episode."""
    steps = {name: torch.from_numpy(episode[name]).to(agent.device) for name in ("frame", "q", "action", "first")}
    embeddings = agent.model.encode(to_images(steps["frame"]) - 0.5, steps["q"])
    states, _ = agent.model.observe(embeddings[:, None], steps["action"][:, None], steps["first"][:, None])
    return torch.cat([agent.model.decoder(some)[0].argmax(1) for some in states[:, 0].split(64)]).cpu().numpy()


def beside_masks(frames: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Each frame, and on its right the same with the predicted objects in colour."""
    colours = np.array([(0, 0, 0), (230, 97, 0), (0, 114, 178), (0, 158, 115), (204, 121, 167)], np.uint8)
    painted = np.where(masks[..., None] > 0, colours[1 + (masks - 1) % (len(colours) - 1)], frames // 2)
    return np.concatenate([frames, painted], 2)


def evaluate(agent: Agent, pair: ActorCritic | None, robot: Robot, episodes: int, gif: Path | None = None) -> Record:
    """Play unseen episodes: their mean measures, and the IoU of the masks that the model predicts in them."""
    rows, overlap, reel = [], np.zeros((2, 2)), []
    for number in range(episodes):
        seed = hunter_env.evaluation_seed(agent.args.seed, number)
        with aside(int(hunter_env.fingerprint(seed), 16)):  # torch keeps only a seed's low bits
            episode, _ = robot.play(Player(agent, pair), seed)
            guess = predict_masks(agent, episode)
        rows.append(robot.measure(episode))
        overlap += robot.count_overlap(guess, episode)
        if gif and number < FILMED:
            reel += list(beside_masks(episode["frame"], guess)[: hunter_env.LONGEST_FILM])
    if gif:
        hunter_env.save_gif(reel, gif)
    returns = np.array([row["return"] for row in rows])
    ious = [both / either if either else None for both, either in overlap.tolist()]
    return {
        "return_mean": float(returns.mean()),
        "return_se": float(returns.std(ddof=1) / episodes**0.5) if episodes > 1 else None,
        "episodes": episodes,
        **{name: float(np.mean([row[name] for row in rows])) for name in robot.MEASURES[1:]},
        "iou": dict(zip(("unmoved", "moved"), ious, strict=True)),
    }


def score_policy(args: Args, agent: Agent, robot: Robot, name: str, folder: Path) -> Record:
    """Evaluate the "explorer" or the "task" actor in full, and say how it did."""
    gif = folder / "videos" / f"{name}.gif" if args.capture_video else None
    score = evaluate(agent, agent.task if name == "task" else agent.explorer, robot, args.eval_episodes, gif)
    print(
        f"{name}: return {score['return_mean']:.2f}, contact on {score['contact_rate']:.1%} of steps; in an episode, "
        f"objects move {score['positional_displacement']:.3f} m and turn {score['angular_displacement']:.2f} rad"
    )
    return score


def score_both(args: Args, agent: Agent, robot: Robot, folder: Path) -> Record:
    scores = {name: score_policy(args, agent, robot, name, folder) for name in ("explorer", "task")}
    return {"explorer": scores["explorer"], "eval": {args.env_id: scores["task"]}}


def record(run: "Run", learner: Learner, robot: Robot, step: int, measures: dict[str, float]) -> None:
    """After each episode: keep its measures, evaluate if it is time to, then log and save."""
    args, agent = run.args, learner.agent
    points = hunter_env.Episodes.CURVE_POINTS
    bins = run.kept.setdefault("bins", torch.zeros(points, 1 + len(robot.MEASURES), dtype=torch.float64))
    if measures:  # an episode that the end of a phase cut short has none
        bins[(step - 1) * points // run.total] += torch.tensor([1, *measures.values()])  # episodes, and summed measures

    scalars = learner.mean_losses() | {f"charts/episodic_{name}": x for name, x in measures.items()}
    due = step == run.total or step // args.eval_every > run.step // args.eval_every
    if due and all(map(math.isfinite, scalars.values())):
        score = evaluate(agent, agent.task, robot, math.ceil(args.eval_episodes / 5))["return_mean"]
        scalars[f"eval/{args.env_id}"] = score
        run.kept.setdefault("eval_curve", []).append([step, score])
    run.advance(step, scalars)


def conclude(run: "Run", agent: Agent, robot: Robot) -> Record:
    args, bins = run.args, run.kept["bins"].tolist()
    curves: dict[str, list[list[float]]] = {name: [] for name in robot.MEASURES}
    for index, (episodes, *sums) in enumerate(bins):
        for name, total in zip(robot.MEASURES, sums, strict=True):
            if episodes:
                curves[name].append([math.ceil((index + 1) * run.total / len(bins)), float(f"{total / episodes:.4g}")])
    findings = run.identity | {
        "weights_id": weights_id(agent.state_dict()),
        "eval": {args.env_id: score_policy(args, agent, robot, "task", run.folder)},
        "curve": curves.pop("return"),
        "measure_curves": curves,
        "eval_curves": {args.env_id: run.kept["eval_curve"]},
        "pretraining": run.kept.get("pretraining"),
        "mujoco": robot.mujoco.__version__,
    }
    return write_result(run.folder, args, run.total, run.seconds, findings)


# ---------------------------------------------------------------------------------------------------------------- Files


class Run:
    """A run while it trains. Its checkpoints hold the `parts`, and whatever is put into `kept`."""

    def __init__(self, args: Args, identity: Record, total: int, parts: Record) -> None:
        self.args, self.identity, self.total, self.parts = args, identity, total, parts
        self.folder, self.step, self.seconds, self.saved_at = Path(args.run_dir), 0, 0.0, -math.inf
        self.kept: Record = {}
        self.unlogged: dict[int, dict[str, float]] = {}  # they wait for a checkpoint, so that no step shows twice
        if checkpoint := last_checkpoint(args):
            for name, part in parts.items():
                part.load_state_dict(checkpoint[name])
            self.step, self.seconds, self.kept = checkpoint["step"], checkpoint["seconds"], checkpoint["kept"]
            torch.set_rng_state(checkpoint["rng"])
        self.tracker = start_tracking(args, self.kept) if args.track else None
        self.writer = SummaryWriter(self.folder)
        lines = [f"    {name}: {value!r}" for name, value in asdict(args).items()]  # indented: shown as typed
        self.writer.add_text("hyperparameters", "\n".join(lines), self.step)
        self.began = time.monotonic() - self.seconds
        self.first_step, self.first_seconds = self.step, self.seconds  # a resumed run may be on another machine
        print(f"{'Resuming' if self.step else 'Training'} at step {self.step:,} in {self.folder}", flush=True)

    def advance(self, step: int, scalars: dict[str, float]) -> None:
        """Record that training has reached `step`."""
        if not all(map(math.isfinite, scalars.values())):
            raise SystemExit("a loss is not finite: begin again with a lower --learning-rate and a new --run-dir")
        is_due = step == self.total or step // self.args.save_every > self.step // self.args.save_every
        self.step, self.seconds = step, time.monotonic() - self.began
        speed = (step - self.first_step) / (self.seconds - self.first_seconds)
        self.unlogged[step] = scalars | {"charts/SPS": speed}
        if is_due or self.seconds > self.saved_at + SAVE_SECONDS:
            self.save()
            mean = scalars.get("charts/episodic_return")
            status = "" if mean is None else f"return {mean:.3g}, "
            left = timedelta(seconds=round((self.total - step) / speed))
            print(f"step {step:,} of {self.total:,}: {status}{speed:,.0f} steps/s, {left} left", flush=True)

    def save(self) -> None:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"step": self.step, "seconds": self.seconds, "kept": self.kept, "rng": torch.get_rng_state()}
        store(self.folder / "checkpoint.pt", "checkpoint", self.args, self.identity | state)
        for step, scalars in self.unlogged.items():
            for tag, value in scalars.items():
                self.writer.add_scalar(tag, value, step)
            if self.tracker:
                self.tracker.log(scalars | {"global_step": step}, step=step)
        self.writer.flush()
        self.unlogged, self.saved_at = {}, self.seconds

    def close(self) -> None:
        if self.tracker:
            self.tracker.finish()  # a stop is no failure
        self.writer.close()


@contextlib.contextmanager
def open_run(args: Args, identity: Record, total: int, parts: Record) -> Iterator[Run]:
    """Lock the run's folder, and begin or resume."""
    Path(args.run_dir).mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(Path(args.run_dir, ".lock"))
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise SystemExit(f"another process is training in {args.run_dir}") from None
    except (NotImplementedError, OSError):  # as on some clusters
        hunter_env.warn(f"{args.run_dir} cannot be locked, so start no second run in it.")
    try:
        with contextlib.closing(Run(args, admit(args, identity), total, parts)) as run:
            yield run
    except OSError as error:
        raise SystemExit(f"{args.run_dir} has stopped: {error}. The same command resumes it") from None
    finally:
        lock.release()


def start_tracking(args: Args, kept: Record) -> Any:
    """A resumed run goes on in the same Weights & Biases run."""
    options: Record = {"project": args.wandb_project_name, "entity": args.wandb_entity, "config": asdict(args)}
    options |= {"name": Path(args.run_dir).name, "dir": args.run_dir, "id": kept.get("wandb_id"), "resume": "allow"}
    try:
        tracker = importlib.import_module("wandb").init(**options)
    except Exception as error:
        raise SystemExit(f"--track needs `pip install wandb` and a login: {' '.join(str(error).split())}") from None
    kept["wandb_id"] = tracker.id
    return tracker


def admit(args: Args, identity: Record) -> Record:
    """Refuse a folder that holds another run. Returns the identity, with what the run has recorded before."""
    earlier = earlier_run(args)
    identity = {name: earlier.get(name) for name in ("source_id", "started_from")} | identity
    if not earlier:
        return identity
    for name, old in changes(stored_args(earlier), args).items():
        if not may_differ(args, name, old):
            raise SystemExit(f"{args.run_dir} began with {flag(name)} {old}: keep that, or choose another --run-dir")
    for name, now in identity.items():
        if name.endswith("_id") and earlier.get(name) not in (None, now):
            raise SystemExit(f"the {name[:-3]} has changed since {args.run_dir} began: choose another --run-dir")
    for name, what in (("code", f"{SCRIPT}.py"), ("game_code", "the game")):
        identity[name], has_changed = hunter_env.lineage(earlier.get(name), identity[name])
        if has_changed and not args.trust_code:
            advice = "begin a new run with --exp-name or --run-dir, or add --trust-code if that is harmless"
            raise SystemExit(f"{what} has changed since it trained {args.run_dir}: {advice}")
    return identity


def earlier_run(args: Args) -> Record:
    """The result in the run's folder, or else its checkpoint."""
    result = Path(args.run_dir, "result.json")
    return load(result, "result") if result.exists() and not args.eval_only else last_checkpoint(args)


def last_checkpoint(args: Args) -> Record:
    path = Path(args.run_dir, "checkpoint.pt")
    checkpoint = load(path, "checkpoint") if path.exists() else {}
    if args.eval_only and not checkpoint.get("step"):
        raise SystemExit(f"there is no checkpoint of a trained agent at {path}")
    return checkpoint if checkpoint.get("step") else {}


def weights_id(weights: Record) -> str:
    tensors = [x.cpu().numpy().tobytes() for x in weights.values() if isinstance(x, Tensor)]
    return hashlib.sha256(b"".join(tensors)).hexdigest()[:8]


def write_result(folder: Path, args: Args, steps: int, seconds: float, findings: Record) -> Record:
    device, cpu_info = pick_device(args.device), Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    hardware = {"cpu": cpu[1] if cpu else platform.machine(), "threads": torch.get_num_threads()}
    hardware["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    packages = ("torch", "numpy", "scikit-learn", "gymnasium", "crafter")
    versions = {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in packages}
    about = {"steps": steps, "steps_per_second": steps / seconds, "versions": versions, "hardware": hardware}
    store(folder / "result.json", "result", args, about | findings | {"defaults": asdict(Settings())})
    print(f"Wrote {folder / 'result.json'}")
    return load(folder / "result.json", "result")


def store(path: Path, kind: str, args: Args, contents: Record) -> None:
    """Write a file whole or not at all."""
    contents = {"format": FORMAT, "kind": kind, "script": SCRIPT, "args": asdict(args), **contents}
    buffer, draft = io.BytesIO(), path.with_name(f".{path.name}.tmp")
    if path.suffix == ".json":  # indented, but with each list on one line
        buffer.write(re.sub(r"\n +(?=[-\d\[\]])", "", json.dumps(contents, indent=1) + "\n").encode())
    else:
        torch.save(tree_map_only(Tensor, Tensor.cpu, contents), buffer)
    path.parent.mkdir(parents=True, exist_ok=True)
    with draft.open("wb") as file:
        file.write(buffer.getbuffer())
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def load(path: Path, kind: str) -> Record:
    if not path.is_file():
        raise SystemExit(f"there is no {kind} file at {path}")
    data = io.BytesIO(path.read_bytes())
    try:
        if path.suffix != ".json" and zipfile.ZipFile(data).testzip():  # torch.load skips the checksums
            raise zipfile.BadZipFile
        data.seek(0)
        contents = json.load(data) if path.suffix == ".json" else torch.load(data, "cpu", weights_only=True)
        if contents.get("format") > FORMAT:
            raise SystemExit(f"{path} has format {contents['format']}, newer than this script's {FORMAT}: update it")
        found, script, _ = contents["kind"], contents["script"], dict(contents["args"])
    except Exception:  # damage shows up as almost any error
        raise SystemExit(f"{path} is cut short, damaged or not a {kind} file of this project") from None
    if found != kind or (script != SCRIPT and kind != "detector"):
        raise SystemExit(f"{path} is a {found} file of {script}.py, not a {kind} file for {SCRIPT}.py")
    return contents.get("kept", {}) | contents  # older checkpoints have their identity in `kept`


# ---------------------------------------------------------------------------------------------------------------- Flags


def pick_device(name: str) -> torch.device:
    """A GPU is tried first, since torch may see one for which it has no kernels."""
    wanted = name if name != "auto" else "cuda" if torch.cuda.device_count() else "cpu"
    try:
        torch.ones(1, device=wanted).exp().item()
    except Exception as error:  # each kind of device fails in its own way
        problem = f"torch cannot use --device {wanted} ({str(error).splitlines()[0]}); pytorch.org lists its builds"
        if name != "auto":
            raise SystemExit(problem) from None
        hunter_env.warn(f"{problem}. Install one for this GPU and driver. Until then, the CPU trains.")
        return torch.device("cpu")
    return torch.device(wanted)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def changes(args: Args, base: Args) -> Record:
    """The settings in which `args` differs from `base`."""
    return {name: getattr(args, name) for name in asdict(Settings()) if getattr(args, name) != getattr(base, name)}


def stored_args(record: Record) -> Args:
    """The flags in a file, but for those that hold for one command. A flag newer than the file has its default."""
    names = asdict(Args()).keys() - {"device", "run_dir", "trust_code", "track", "capture_video"}
    stored = {name: record["args"][name] for name in names & record["args"].keys()}
    tuples: Record = {name: tuple(x) for name, x in stored.items() if isinstance(x, list)}  # JSON has none
    return read_flags([], Args(**stored | tuples))


def read_flags(words: list[str], defaults: Args) -> Args:
    args = tyro.cli(Args, args=words, default=defaults) if words else replace(defaults)
    return replace(args, env_id=args.env_id and hunter_env.canonical_id(args.env_id))


def peek(words: list[str]) -> Args:
    """The flags without --help, which waits until it can show the defaults that they choose."""
    return read_flags([word for word in words if word not in ("-h", "--help")], Args())


def default_folder(args: Args, base: Args, *words: Any) -> str:
    """Under runs/: the words, any --exp-name, and a hash of the other settings in which `args` differs from `base`."""
    parts = [hunter_env.file_name(str(word)) for word in words]
    if args.exp_name:
        parts.append(hunter_env.distinct_name(args.exp_name))
    if changed := changes(args, replace(base, env_id=args.env_id, seed=args.seed, exp_name=args.exp_name)):
        parts.append(hunter_env.fingerprint(changed))
    return "runs/" + "__".join(parts)


def over_begun_run(words: list[str], today: Args) -> Args:
    """Once a run has begun, its stored flags are the defaults."""
    earlier = earlier_run(today)
    if not earlier:
        return today
    args = read_flags(words, replace(stored_args(earlier), run_dir=today.run_dir))
    if not args.eval_only and (kept := changes(args, today)):
        hunter_env.warn(f"{args.run_dir} keeps its {', '.join(f'{flag(name)} {x}' for name, x in kept.items())}.")
    return args


def fine_tuning_defaults(source: str) -> Args:
    """The settings in a pretrained.pt, with its run's steps of fine-tuning."""
    saved = stored_args(load(Path(source), "pretrained"))
    steps = saved.total_timesteps - pretraining_steps(saved) or saved.total_timesteps
    return replace(saved, total_timesteps=steps, pretrain_share=0.0, warmup_share=0.0)


def parse_args(argv: list[str] | None = None) -> Args:
    """Flags override the preset or, with --pretrained, the settings in that file."""
    words = sys.argv[1:] if argv is None else argv
    given = peek(words)
    base = Args(preset=given.preset, preset_values=PRESETS[given.preset], **PRESETS[given.preset])
    if given.pretrained and not (given.run_dir and earlier_run(given)):
        base = fine_tuning_defaults(given.pretrained)
    args = read_flags(words, base)
    args.run_dir = args.run_dir or default_folder(args, base, args.env_id, SCRIPT, args.preset, args.seed)
    args = over_begun_run(words, args)

    if args.batch_length < 2 or args.batch_size * args.batch_length > 16_384:
        raise SystemExit("--batch-length must be 2 or more, and a batch at most 16,384 steps")
    if (particles := min(args.num_starts, args.batch_size * args.batch_length) * (args.horizon + 1)) > 32_768:
        raise SystemExit(f"--num-starts and --horizon make {particles:,} imagined states; the limit is 32,768")
    for name in ("learning_starts", "buffer_size"):
        if getattr(args, name) < args.batch_length:
            raise SystemExit(f"{flag(name)} {getattr(args, name)} is less than --batch-length {args.batch_length}")
    if args.method != "scratch" and args.warmup_share > args.pretrain_share:
        raise SystemExit(f"--warmup-share {args.warmup_share} cannot exceed --pretrain-share {args.pretrain_share}")
    if args.pretrained and args.pretrain_share:
        raise SystemExit("with --pretrained, --pretrain-share must be 0")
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
    report = threading.excepthook  # on a full disk, TensorBoard's thread fails and then hands its error to this one
    threading.excepthook = lambda failure: None if isinstance(failure.exc_value, OSError) else report(failure)
    try:
        train(parse_args(argv))
    except (hunter_env.GameError, OSError) as error:
        raise SystemExit(str(error)) from None
    except KeyboardInterrupt:
        print("Stopped. The same command resumes from the last checkpoint.", file=sys.stderr)
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
