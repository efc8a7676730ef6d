"""FOCUS: an object-centric world model (Ferraro et al. 2025), adapted from robot arms to grid games.

    python focus_dreamer.py --preset quick --explore cow         # masks from Hunter's true grid
    python focus_dreamer.py --preset quick --detector shipped    # masks from SPACE: no supervision at all
    python focus_dreamer.py --pretrained DIR/pretrained.pt --env-id Hunter-Z1C1-v0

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
import importlib.util
import io
import itertools
import json
import math
import os
import platform
import re
import shlex
import signal
import sys
import threading
import time
import typing
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import filelock
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from PIL import Image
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


@dataclass
class Args:
    """Train FOCUS. The defaults shown are the original's. The same command again resumes a stopped run."""

    method: Literal["focus", "random", "dreamer"] = "focus"  # or: explore at random; or: no objects and no exploration
    detector: str | None = None  # masks from this detector.pt, or the "shipped" one; by default, Hunter's true grid
    trust_detector: bool = False  # use it although it was made for another game, such as one with the same sprites
    pretrained: str | None = None  # only fine-tune, from a run's pretrained.pt and with that run's settings
    explore: str = ""  # the slots in r_expl, such as cow or 1,3; by default zombie and cow, or all that are detected
    model: Literal["paper", "flat", "grid"] = "paper"  # the original's sizes; a small one; a small one for each cell
    reward_bins: Annotated[Int, Range(0, 1024)] = (
        0  # learn rewards as this many classes, an odd number; 0: squared error
    )
    masked_latents: bool = False  # r_expl weighs each cell's part of a latent by its mask (not in --model paper)
    keep_replay: bool = False  # fine-tune on pre-training's steps too, where the original empties the replay
    rehearsal: Share = 0.0  # or: set those steps aside, and draw just this share of each batch from them

    env_id: str = "Hunter-Z4C4-v0"  # Hunter-ZmCn[-ZmCn...]-v0, Crafter-v0, or module:Id for any Gymnasium game
    preset: Literal["paper", "quick"] = "paper"  # the paper's settings or the laptop recipe; other flags override it
    seed: Annotated[Int, Range(0)] = 1  # seeds the weights, the games and the actions
    total_timesteps: Count = 1_050_000  # steps of all phases together, rounded down to a multiple of --num-envs
    pretrain_share: Share = 1 / 1.05  # the share of those steps that is pre-training; the rest is fine-tuning
    warmup_share: Share = 0.0  # the share, within pre-training, with random actions and only the model learning
    learning_starts: Count = 2000  # steps before the first update, and again once the replay is emptied
    train_frequency: Count = 5  # tau: steps between updates
    num_envs: Count = 5  # games played side by side
    buffer_size: Count = 500_000  # steps that the replay holds
    batch_size: Count = 32  # windows in a batch
    batch_length: Count = 32  # steps in a window
    num_starts: Count = 1024  # states of the batch from which to imagine
    horizon: Count = 15  # steps to imagine
    neighbours: Count = 30  # nearest particles in r_expl
    learning_rate: Positive = 3e-4  # Adam's step size for the world model
    policy_lr: Positive = 8e-5  # and for the actors and critics
    anneal_lr: bool = False  # let both fall to 0 over the second half
    gamma: Share = 0.99  # discount factor
    gae_lambda: Share = 0.95  # lambda of the lambda-returns
    ent_coef: Weight = 3e-3  # weight of the entropy bonus
    barrier_coef: Weight = 0.0  # weight of a log barrier, which keeps every action possible
    head_coef: Weight = 1.0  # weight of the reward and continuation losses
    max_grad_norm: Positive = 100.0  # gradients are clipped to this norm

    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto takes the best at hand
    run_dir: str = ""  # the run's folder; by default under runs/, named after the settings
    exp_name: str = ""  # a name of your own, for the run's folder and its row in the report
    track: bool = False  # log to Weights & Biases too (pip install wandb)
    wandb_project_name: str = "ocarl"  # its project there
    wandb_entity: str | None = None  # and its team
    save_every: Count = 10_000  # steps between checkpoints
    eval_every: Count = 50_000  # steps between evaluations during training, which play a fifth of --eval-episodes
    eval_env_ids: tuple[str, ...] = ()  # tasks to evaluate on; by default the training task, and Z4C4 for Hunter
    eval_episodes: Annotated[Int | None, Range(1, 100_000)] = None  # a task, at the end; 500 for Hunter, else 50
    eval_only: bool = False  # evaluate the checkpoint in --run-dir, with its own settings, into its eval/ folder
    capture_video: bool = False  # save GIFs of the explorer and of the final evaluation under videos/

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
        "trust_detector",
    )


PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "quick": {
        "model": "grid",
        "reward_bins": 21,
        "masked_latents": True,
        "rehearsal": 0.375,
        "total_timesteps": 128_000,
        "pretrain_share": 0.35,
        "warmup_share": 0.2,
        "learning_starts": 1024,
        "train_frequency": 16,
        "num_envs": 16,
        "batch_size": 8,
        "batch_length": 8,
        "num_starts": 64,
        "horizon": 4,
        "learning_rate": 3e-3,
        "policy_lr": 2e-3,
        "anneal_lr": True,
        "gamma": 0.9,
        "gae_lambda": 0.6,
        "ent_coef": 0.015,
        "barrier_coef": 0.001,
        "head_coef": 40.0,
        "eval_every": 6400,
    },
}

FRAME = 64  # a frame's side, in pixels
GRID = 8  # H and W: the cells across a frame
CELL = FRAME // GRID  # a cell's side, in pixels


def takes_shortcuts(x: Tensor) -> bool:
    """A CPU skips work where it can. A GPU does it all, being fastest with fixed shapes and no value read back."""
    return x.is_cpu


CELLS = GRID * GRID
PROPRIOCEPTION = 2 * GRID  # the length of q: the hunter's row and its column, each one-hot


class Sizes(NamedTuple):
    """A state is (cells, features): one vector as in the original, or one for each cell, with shared weights."""

    cells: int
    categoricals: int  # z
    classes: int
    hidden: int  # h, and the RSSM's hidden layers
    extractor: tuple[int, ...]  # its hidden layers, then an object's latent
    head: tuple[int, int]  # an MLP's width before and after it pools the cells


SIZES = {
    "paper": Sizes(cells=1, categoricals=32, classes=32, hidden=200, extractor=(512, 512, 1536), head=(400, 400)),
    "flat": Sizes(cells=1, categoricals=32, classes=16, hidden=256, extractor=(256, 512), head=(256, 256)),
    "grid": Sizes(cells=64, categoricals=1, classes=16, hidden=32, extractor=(32, 8), head=(32, 128)),
}

# ---------------------------------------------------------------------------- Masks without supervision (OCARL's SPACE)

GLIMPSE = 8  # the side, in pixels, to which every box is resampled
GLIMPSE_LENGTH = 3 * GLIMPSE**2
WHAT = 16  # the length of z_what
TAU = 0.8  # a box holds an object if z_pres is at least this likely


class Detector(nn.Module):
    """The inference half of SPACE (Eq. 1): each cell of an 8x8 grid proposes one box. Lengths are in pixels."""

    cell_centres: Tensor
    glimpse_points: Tensor

    def __init__(self, num_categories: int, relative: bool = False) -> None:
        super().__init__()
        self.relative = relative
        self.grid = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=4),
            nn.GroupNorm(4, 16),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 32, 4, stride=2, padding=1),
            nn.GroupNorm(8, 32),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 64, 1),
            nn.GroupNorm(8, 64),
            nn.ReLU(inplace=True),
            nn.Conv2d(64, 1 + 5 + 5, 1),  # see `propose`
        )
        self.what = nn.Sequential(nn.Linear(GLIMPSE_LENGTH, 128), nn.CELU(), nn.Linear(128, 2 * WHAT))  # mean, spread
        self.category = nn.Linear(GLIMPSE_LENGTH, num_categories)  # Eq. 2: PCA and the nearest centre, as one layer
        self.register_buffer("cell_centres", FRAME * square_centres(GRID), persistent=False)
        self.register_buffer("glimpse_points", square_centres(GLIMPSE).T.contiguous() - 0.5, persistent=False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The K surest boxes, surest first, with no sampling. K is HW or, on a CPU, just enough for the fullest image.

        Returns whether each holds an object (B, K), its centre and size (B, K, 2) and its glimpse (B, K, 192).
        """
        pres_logit, mean, _ = self.propose(images)
        probability, cell = pres_logit.sigmoid().sort(dim=1, descending=True, stable=True)
        present = probability >= TAU
        if takes_shortcuts(images):
            count = max(1, int(present.sum(1).max()))
            present, cell = present[:, :count], cell[:, :count]
        centre, size = self.boxes(mean)
        index = cell[..., None].expand(-1, -1, 2)
        centre, size = centre.gather(1, index), size.gather(1, index)
        return present, centre, size, self.crop(images, centre, size)

    def propose(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each cell: z_pres's logit, then the means and the raw spreads of scale (2), shift (2) and depth."""
        frozen_on_cpu = takes_shortcuts(images) and not torch.is_grad_enabled()
        grid = cpu_convolutions(self.grid, images) if frozen_on_cpu else self.grid(images)
        pres_logit, mean, raw_std = grid.flatten(2).mT.split([1, 5, 5], 2)
        return 8.8 * pres_logit[..., 0].tanh(), mean, raw_std  # SPACE's bound keeps the probability off 0 and 1

    def boxes(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Scale, shift and depth (B, HW, 5) -> centres and sizes (B, HW, 2), as x and y."""
        scale, shift, _depth = z.split([2, 2, 1], -1)
        return self.cell_centres + CELL * shift.tanh(), FRAME * scale.sigmoid()

    def crop(self, images: Tensor, centre: Tensor, size: Tensor) -> Tensor:
        """The glimpse x_ij of every box, with one `grid_sample` per frame."""
        half = FRAME / 2  # `grid_sample` measures in half frames, from the middle
        points = (centre / half - 1)[..., None] + size[..., None] * (self.glimpse_points / half)  # (B, K, 2, pixels)
        return F.grid_sample(images, points.mT, align_corners=False).transpose(1, 2).flatten(2)

    def appearance(self, images: Tensor, glimpse: Tensor) -> Tensor:
        """What Eq. 2 clusters: the glimpses or, where the light changes, how they differ from the frame's ground."""
        if not self.relative:
            return glimpse
        some_pixels = images[..., 2::4, 2::4].flatten(2)
        median_colour = some_pixels.sort().values[..., some_pixels.shape[2] // 2]  # (B, 3)
        ground = median_colour.repeat_interleave(GLIMPSE**2, 1)[:, None]
        return F.normalize(glimpse**2 - ground**2, dim=2)  # squares undo gamma


def square_centres(across: int) -> Tensor:
    """The x and y of each square of a grid laid over the unit square, row by row: (across * across, 2)."""
    centres = (torch.arange(across) + 0.5) / across
    return torch.cartesian_prod(centres, centres).flip(1)


def to_images(frames: Tensor) -> Tensor:
    """Frames (B, 64, 64, 3) uint8 -> images (B, 3, 64, 64) in [0, 1], channels last in memory, as convolutions like."""
    return frames.permute(0, 3, 1, 2).float().div_(255)


def label_cells(detector: Detector, images: Tensor, side: int = CELL) -> Tensor:
    """The extended category (Section 3.1) of each cell of `side` pixels, (B, cells): 0 background, else 1 to C."""
    present, centre, _, glimpse = detector(images)
    category = 1 + detector.category(detector.appearance(images, glimpse)).argmax(2)  # Eq. 2, for each box

    # A box lies in the cell that holds its centre.
    across = FRAME // side
    column, row = (centre / side).long().clamp(0, across - 1).unbind(2)
    cell = across * row + column

    # Find each cell's surest box, which is its first, and take its category. One more box stands for the background.
    batch, background = present.shape
    box = torch.arange(background, device=images.device).float().where(present, background)  # MPS reduces no integers
    surest = box.new_full((batch, across**2), background).scatter_reduce(1, cell, box, "amin")
    return F.pad(category, (0, 1)).gather(1, surest.long())


# ------------------------------------------------------------------------------------------------------ The world model


def linear(inputs: int, outputs: int, gain: float = 2**0.5) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def relu_mlp(*widths: int) -> nn.Sequential:
    """Layers with a ReLU after each. They act on the last axis, and so on each cell alike."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [linear(inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class Dense(nn.Sequential):
    """An MLP of a state and, if given, a one-hot action."""

    def forward(self, x: Tensor, action: Tensor | None = None) -> Tensor:
        return super().forward(x if action is None else torch.cat([x, action[..., None, :]], -1))


class Spread(nn.Module):
    """Two layers for each cell alike. Between them, each channel is convolved with a kernel that spans the board."""

    offsets: Tensor

    def __init__(self, inputs: int, width: int, num_actions: int = 0) -> None:
        super().__init__()
        self.first = linear(inputs, width)
        self.second = linear(width, width)
        nn.init.constant_(self.first.bias, -0.5)  # with centred inputs, only cells that stand out send anything

        # At first a channel reads its own cell, a neighbour, or all cells on one side, in each of four directions.
        middle, span = GRID - 1, 2 * GRID - 1
        start = torch.zeros(width // 4, span, span)
        start[:3, middle, middle] = 1
        start[3:6, middle, middle + 1] = 1
        start[6:, middle, middle + 1 :] = 1
        self.kernel = nn.Parameter(torch.cat([start.rot90(turns, (1, 2)) for turns in range(4)]).view(width, -1))
        self.gates = nn.Parameter(0.5 + 0.5 * torch.randn(width, num_actions))  # an action lets some channels through

        cells = torch.cartesian_prod(torch.arange(GRID), torch.arange(GRID))
        rows, columns = (cells[:, None] - cells + middle).unbind(2)  # for each pair of cells, its place in the kernel
        self.register_buffer("offsets", (span * rows + columns).flatten(), persistent=False)

    def forward(self, x: Tensor, action: Tensor | None = None) -> Tensor:
        """(..., cells, inputs) -> (..., cells, width). As a matrix, the convolution trains far faster than `conv2d`."""
        centred = (x - x.mean(-2, keepdim=True)).flatten(0, -2)
        y = torch.addmm(self.first.bias[:, None], self.first.weight, centred.T).relu_()  # channels first
        y = y.view(len(y), -1, CELLS) @ self.kernel.index_select(1, self.offsets).view(-1, CELLS, CELLS)
        if action is not None:
            y = y * (self.gates @ action.flatten(0, -2).T.float())[..., None]
        return self.second(y.flatten(1).T).relu_().view(*x.shape[:-1], -1)


class Head(nn.Module):
    """States (..., cells, features) -> (..., outputs): four hidden layers, with the cells pooled after the second."""

    def __init__(self, sizes: Sizes, outputs: int, gain: float, num_actions: int = 0) -> None:
        super().__init__()
        features = sizes.categoricals * sizes.classes + sizes.hidden
        before, after = sizes.head
        self.cells: nn.Module
        if sizes.cells > 1:
            self.cells = Spread(features, before, num_actions)
        else:
            self.cells = Dense(relu_mlp(features + num_actions, before, before))
        self.pooled = nn.Sequential(relu_mlp(before, after, after), linear(after, outputs, gain))

    def forward(self, states: Tensor, action: Tensor | None = None) -> Tensor:
        return self.pooled(self.cells(states, action).max(-2).values)


def sample_straight_through(probs: Tensor) -> Tensor:
    """One-hot samples along the last axis, with the gradient of their probabilities."""
    uniform = torch.rand(*probs.shape[:-1], 1, dtype=probs.dtype).to(probs.device)  # on the CPU, like the actions
    drawn = (probs.detach().cumsum(-1)[..., :-1] < uniform).sum(-1, keepdim=True)
    zeros_with_gradient = probs - probs.detach()
    return zeros_with_gradient.scatter_add(-1, drawn, torch.ones_like(uniform))


def categorical_kl(q: Tensor, p: Tensor) -> Tensor:
    """KL(q || p) of (..., cells, categoricals, classes): summed over a state, averaged over states."""
    return (q * (q / p).log()).sum((-3, -2, -1)).mean()


class RSSM(nn.Module):
    """The recurrent state-space model of Dreamer. A state joins z, one-hot categoricals, and h, a GRU's memory."""

    def __init__(self, sizes: Sizes, num_actions: int, embedding: int) -> None:
        super().__init__()
        self.sizes = sizes
        z, h = sizes.categoricals * sizes.classes, sizes.hidden  # their lengths
        self.state_shape = (sizes.cells, z + h)
        self.inputs = Spread(z, h, num_actions) if sizes.cells > 1 else Dense(relu_mlp(z + num_actions, h))
        self.gates = nn.Sequential(linear(2 * h, 3 * h), nn.LayerNorm(3 * h))
        self.prior = nn.Sequential(relu_mlp(h, h), linear(h, z, 1))
        norm = nn.LayerNorm(z)  # unbounded logits saturate early, with two kinds of object in one class
        nn.init.constant_(norm.weight, 2)
        self.posterior = nn.Sequential(relu_mlp(h + embedding, h), linear(h, z, 1), norm)

    def forward(self, state: Tensor, action: Tensor, embedding: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The state after a one-hot action, and z's distribution: the posterior or, with no frame, the prior."""
        z, h = state[..., : -self.sizes.hidden], state[..., -self.sizes.hidden :]
        h = self.gru_step(self.inputs(z, action), h)
        probs = self.probs(self.prior(h) if embedding is None else self.posterior(torch.cat([h, embedding], 2)))
        z = sample_straight_through(probs).flatten(2)
        if self.sizes.categoricals == 1:
            z = 4 * z  # h would drown a lone 1
        return torch.cat([z, h], 2), probs

    def gru_step(self, x: Tensor, h: Tensor) -> Tensor:
        reset, candidate, update = self.gates(torch.cat([x, h], 2)).chunk(3, 2)
        candidate = (reset.sigmoid() * candidate).tanh()
        return h.lerp(candidate, (update - 1).sigmoid())  # the - 1 makes it keep h at first

    def probs(self, logits: Tensor) -> Tensor:
        floor = 0.001 / self.sizes.cells  # a little of the uniform distribution keeps the KL finite
        return (1 - floor) * logits.unflatten(-1, (-1, self.sizes.classes)).softmax(-1) + floor / self.sizes.classes

    def kl_loss(self, states: Tensor, posterior: Tensor) -> Tensor:
        """L_KL pulls the prior to the posterior five times as hard as the other way, and neither below one nat."""
        prior = self.probs(self.prior(states[..., -self.sizes.hidden :]))
        dynamics = categorical_kl(posterior.detach(), prior).clamp(min=1)
        representation = categorical_kl(posterior, prior.detach()).clamp(min=1)
        return 0.5 * dynamics + 0.1 * representation


class ObjectDecoder(nn.Module):
    """States -> a latent o_k for each of K slots -> its mask and its colours, for each patch of `side` pixels."""

    def __init__(self, sizes: Sizes, num_slots: int, side: int) -> None:
        super().__init__()
        self.side = side
        *hidden, latent = sizes.extractor
        self.embed = linear(sizes.categoricals * sizes.classes + sizes.hidden, hidden[0])
        self.slots = nn.Parameter(torch.randn(num_slots, 1, hidden[0]))  # the first layer's weights for onehot(k)
        self.extractor = nn.Sequential(nn.ReLU(inplace=True), relu_mlp(*hidden), linear(hidden[-1], latent, 1))
        if side == CELL:
            share, features = latent * sizes.cells // CELLS, 16  # each patch decodes its share of o_k
            self.body = nn.Sequential(nn.Unflatten(1, (CELLS, share)), relu_mlp(share, features))
        else:  # the original's, from a 1x1 map to 64x64 pixels
            features = 4
            self.body = nn.Sequential(
                nn.Unflatten(1, (latent, 1, 1)),
                nn.ConvTranspose2d(latent, 192, 5, stride=2),
                nn.ELU(),
                nn.ConvTranspose2d(192, 96, 5, stride=2),
                nn.ELU(),
                nn.ConvTranspose2d(96, 48, 6, stride=2),
                nn.ELU(),
                nn.ConvTranspose2d(48, features, 6, stride=2),
            )
        self.mask = linear(features, 1, gain=0.1)
        self.rgb = linear(features, 3 * side**2, gain=0.1)

    def extract(self, states: Tensor, slots: list[int] | slice = slice(None)) -> Tensor:
        """The object latent extractor: states (B, cells, features) -> o (B, K, latent)."""
        return self.extractor(self.embed(states)[:, None] + self.slots[slots]).flatten(2)

    def masked_latents(self, states: Tensor, slots: list[int]) -> Tensor:
        """`extract`, with each cell's part fading where the slot's mask does."""
        objects = self.extract(states)
        features = self.body(objects.flatten(0, 1)).unflatten(0, objects.shape[:2])
        masks = self.mask(features).softmax(1)  # (B, K, cells, 1)
        return (masks * objects.unflatten(2, (CELLS, -1)))[:, slots].flatten(2)

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Log-masks (B, K, patches), and the features (B, K, patches, F) from which `rgb` makes the colours."""
        features = self.body(self.extract(states).flatten(0, 1)).unflatten(0, (len(states), -1))
        if self.side == 1:
            features = features.flatten(3).mT
        return self.mask(features)[..., 0].log_softmax(1), features

    def losses(self, states: Tensor, frames: Tensor, masks: Tensor) -> dict[str, Tensor]:
        """L_mask, with a patch weighted by its side, and L_rgb. `masks` (B, 8, 8) gives each cell's slot."""
        log_masks, features = self(states)
        batch, num_slots, _ = log_masks.shape
        repeats = CELL // self.side
        owner = masks.repeat_interleave(repeats, 1).repeat_interleave(repeats, 2).flatten(1)  # (B, patches)
        # The given masks zero every other slot's error, so only the owner's colours are worked out.
        colours = self.rgb(features.take_along_dim(owner[:, None, :, None], 1)[:, 0])
        return {
            "mask": self.side * F.nll_loss(log_masks, owner, reduction="sum") / batch,
            "rgb": F.mse_loss(colours, to_patches(frames, self.side), reduction="sum") / (2 * batch * num_slots),
        }

    def paint(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Masks (B, K, 64, 64, 1) and colours (B, K, 64, 64, 3), both in [0, 1]."""
        log_masks, features = self(states)
        colours = self.rgb(features)
        masks = log_masks.exp()[..., None].expand_as(colours)
        return from_patches(masks, self.side)[..., :1], (from_patches(colours, self.side) + 0.5).clamp(0, 1)


def to_patches(frames: Tensor, side: int) -> Tensor:
    """Frames (B, 64, 64, 3) uint8 -> (B, patches, 3 * side * side) in [-0.5, 0.5]."""
    patches = frames.reshape(-1, FRAME // side, side, FRAME // side, 3 * side).transpose(2, 3)
    return patches.reshape(len(frames), -1, 3 * side**2).float().div_(255).sub_(0.5)


def from_patches(patches: Tensor, side: int) -> Tensor:
    """(B, K, patches, 3 * side * side) -> (B, K, 64, 64, 3)."""
    batch, num_slots = patches.shape[:2]
    pixels = patches.reshape(batch, num_slots, FRAME // side, FRAME // side, side, 3 * side).transpose(3, 4)
    return pixels.reshape(batch, num_slots, FRAME, FRAME, 3)


class RewardBins(nn.Module):
    """Rewards as classes, evenly spaced after symlog (as in DreamerV3). A rare reward is learned far sooner so."""

    LARGEST = 15.0  # a reward beyond this counts as this
    centres: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        places = math.log1p(self.LARGEST) * torch.linspace(-1, 1, count)
        self.register_buffer("centres", places.sign() * places.abs().expm1(), persistent=False)

    def mean(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) @ self.centres

    def loss(self, logits: Tensor, rewards: Tensor) -> Tensor:
        """Cross-entropy with the two nearest classes, weighted so that their mean is the reward."""
        rewards = rewards.clamp(-self.LARGEST, self.LARGEST)
        above = torch.bucketize(rewards, self.centres[1:-1]) + 1
        low, high = self.centres[above - 1], self.centres[above]
        log_probs = logits.log_softmax(-1).gather(-1, torch.stack([above - 1, above], -1))
        return -log_probs[..., 0].lerp(log_probs[..., 1], (rewards - low) / (high - low))


class WorldModel(nn.Module):
    def __init__(self, args: Args, num_actions: int, num_slots: int, proprioception: bool) -> None:
        super().__init__()
        self.args, self.num_actions = args, num_actions
        sizes = SIZES[args.model]
        layers: list[nn.Module] = []
        if args.model == "paper":
            for inputs, outputs in itertools.pairwise((3, 48, 96, 192, 384)):
                layers += [nn.Conv2d(inputs, outputs, 4, stride=2), nn.ELU()]
            frame_code = outputs * 2 * 2
            q_widths = [400] * 4
        else:  # the same layers for each cell's patch of pixels
            for inputs, outputs in itertools.pairwise((3 * CELL**2, 32, 16)):
                layers += [linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()]
            frame_code = outputs * CELLS // sizes.cells
            q_widths = [sizes.hidden // 4]
        self.encoder = nn.Sequential(*layers)
        self.q_encoder = relu_mlp(PROPRIOCEPTION, *q_widths) if proprioception else None
        self.q_head = Head(sizes, PROPRIOCEPTION, gain=1) if proprioception else None
        self.rssm = RSSM(sizes, num_actions, frame_code + q_widths[-1] if proprioception else frame_code)
        self.decoder = ObjectDecoder(sizes, num_slots, side=1 if args.model == "paper" else CELL)
        self.reward_head = Head(sizes, args.reward_bins or 1, gain=0, num_actions=num_actions)
        self.bins = RewardBins(args.reward_bins) if args.reward_bins else None
        self.continue_head = Head(sizes, 1, gain=0, num_actions=num_actions)

    def encode(self, frames: Tensor) -> Tensor:
        """Frames (B, 64, 64, 3) -> e (B, cells, embedding)."""
        pixels = to_images(frames) - 0.5 if self.args.model == "paper" else 4 * to_patches(frames, CELL)
        e = self.encoder(pixels).reshape(len(frames), self.rssm.sizes.cells, -1)
        if self.q_encoder is None:
            return e
        return torch.cat([e, self.q_encoder(self.proprioception(frames))[:, None].expand(-1, e.shape[1], -1)], 2)

    def proprioception(self, frames: Tensor) -> Tensor:
        """symlog(q), (B, 16). The hunter plays the robot's part, and feels its own row and column."""
        hunter = torch.from_numpy(hunter_env.read_grids(frames.cpu().numpy()) == hunter_env.HUNTER)
        return torch.cat([hunter.any(2), hunter.any(1)], 1).float().log1p().to(frames.device)

    def outcome(self, states: Tensor, actions: Tensor, on_task: bool = True) -> tuple[Tensor, Tensor]:
        """The reward of an action, and the logit of the episode going on. Rewards shape the states only `on_task`.

        The original reads the next state. But imagined zombies often just vanish from that, which would pass for a hit.
        """
        reward, goes_on = self.heads(states, actions, on_task)
        return self.bins.mean(reward) if self.bins else reward[..., 0], goes_on

    def heads(self, states: Tensor, actions: Tensor, on_task: bool) -> tuple[Tensor, Tensor]:
        """`outcome`, with the reward as its head gives it: (..., 1), or the logits of its bins."""
        action = F.one_hot(actions, self.num_actions)
        reward = self.reward_head(states if on_task else states.detach(), action)
        return reward, self.continue_head(states, action)[..., 0]

    def observe(self, frames: Tensor, actions: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """The states and posteriors of windows (T, B). `actions` led to `frames`; `first` marks an episode's start."""
        embeddings = self.encode(frames.flatten(0, 1)).unflatten(0, first.shape)
        state, steps = embeddings.new_zeros(first.shape[1], *self.rssm.state_shape), []
        goes_on = (~first).float()
        goes_on[0] = 0  # a window, like an episode, starts from nothing
        for embedding, action, keep in zip(embeddings, F.one_hot(actions, self.num_actions), goes_on, strict=True):
            state, posterior = self.rssm(state * keep[:, None, None], action * keep[:, None], embedding)
            steps.append((state, posterior))
        return torch.stack([state for state, _ in steps]), torch.stack([posterior for _, posterior in steps])

    def loss(self, batch: dict[str, Tensor], on_task: bool) -> tuple[dict[str, Tensor], Tensor]:
        """The terms of the model's loss, and the batch's states."""
        states, posterior = self.observe(batch["frame"], batch["action"], batch["first"])
        flat, frames = states.flatten(0, 1), batch["frame"].flatten(0, 1)
        terms = self.decoder.losses(flat, frames, batch["masks"].flatten(0, 1).long())
        terms["kl"] = self.rssm.kl_loss(states, posterior)
        if self.q_head is not None:
            terms["proprioception"] = (self.q_head(flat) - self.proprioception(frames)).square().sum(1).mean()
        reward, goes_on = self.heads(states[:-1], batch["action"][1:], on_task)
        paid = batch["reward"][1:]
        error = self.bins.loss(reward, paid) if self.bins else (reward[..., 0] - paid).square() / 2
        weight = self.args.head_coef * ~batch["first"][1:]  # no action leads to a new episode
        terms["reward"] = (weight * error).mean()
        terms["continue"] = F.binary_cross_entropy_with_logits(goes_on, (~batch["terminal"][1:]).float(), weight)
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
    """Discrete actions pass no gradient through the dynamics, so the actor learns by REINFORCE, as in DreamerV3."""

    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        self.args, sizes = args, SIZES[args.model]
        self.actor, self.critic = Head(sizes, num_actions, 0.01), Head(sizes, 1, 0)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.return_range = Moving()

    def loss(
        self, states: Tensor, actions: Tensor, logits: Tensor, rewards: Tensor, goes_on: Tensor
    ) -> dict[str, Tensor]:
        """`states` is s_0 to s_H; the others are (H, B, ...), for the step from each state to the next."""
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.critic.parameters(), strict=True):
                slow.lerp_(fast, 0.02)
            values, discounts = self.target(states)[..., 0], self.args.gamma * goes_on
            returns = lambda_returns(rewards, discounts, values[1:], self.args.gae_lambda)
            weights = F.pad(discounts[:-1], (0, 0, 1, 0), value=1).cumprod(0)  # the chance of getting this far
            scale = self.return_range(returns.quantile(0.95) - returns.quantile(0.05)).clamp(min=1)
        policy = torch.distributions.Categorical(logits=logits, validate_args=False)
        return {
            "actor": -(weights * policy.log_prob(actions) * (returns - values[:-1]) / scale).mean(),
            "entropy": -self.args.ent_coef * (weights * policy.entropy()).mean(),
            # The entropy's gradient vanishes once one action is certain. That of the mean log-probability does not.
            "barrier": -self.args.barrier_coef * (weights * policy.logits.mean(2)).mean(),
            "critic": (weights * (self.critic(states[:-1])[..., 0] - returns).square()).mean() / 2,
        }


def sample_actions(logits: Tensor) -> Tensor:
    """By the Gumbel-max trick, on the CPU: one generator then holds all of a run's randomness, on any device."""
    return (logits.cpu() - torch.empty(logits.shape).exponential_().log()).argmax(1)


class Agent(nn.Module):
    """The world model, the task actor-critic and, for FOCUS itself, the exploration actor-critic."""

    def __init__(self, args: Args, num_actions: int, detector_file: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.args, self.detector_file = args, detector_file
        self.detector = None
        if detector_file:
            self.names = ["background", *detector_file["names"]]
            self.explored = explored_slots(args, self.names, default=detector_file["names"])
            self.detector = Detector(len(detector_file["names"]), detector_file["relative"]).requires_grad_(False)
            self.detector.load_state_dict(detector_file["weights"])
        else:
            self.names = list(hunter_env.HUNTER_KINDS)
            self.explored = explored_slots(args, self.names, default=["zombie", "cow"])
        if args.method == "dreamer":  # one slot that owns every pixel: an ordinary decoder
            self.names = ["image"]
        privileged = hunter_env.is_hunter(args.env_id) and not detector_file
        self.model = WorldModel(args, num_actions, len(self.names), proprioception=privileged)
        self.task = ActorCritic(args, num_actions)
        self.explorer = ActorCritic(args, num_actions) if args.method == "focus" else None
        self.reward_mean, self.reward_std = Moving(), Moving()

    @property
    def device(self) -> torch.device:
        return self.reward_mean.average.device

    @torch.no_grad()
    def label(self, frames: np.ndarray) -> np.ndarray:
        """The masks, as the slot that owns each cell (B, 8, 8). They are targets only, never inputs."""
        if self.args.method == "dreamer":
            return np.zeros((len(frames), GRID, GRID), np.uint8)
        if self.detector is None:
            return hunter_env.read_grids(frames)
        images = to_images(torch.from_numpy(frames).to(self.device))
        return label_cells(self.detector, images).view(-1, GRID, GRID).cpu().numpy()

    def choose(self, pair: ActorCritic | None, state: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their logits, from a pair's actor or else uniform."""
        logits = pair.actor(state) if pair else state.new_zeros(len(state), self.model.num_actions)
        return sample_actions(logits.detach()).to(self.device), logits

    def imagine(self, pair: ActorCritic | None, starts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """States (H + 1, B, ...), and the actions and logits between them. Only the logits carry a gradient."""
        states, choices = [starts], []
        for _ in range(self.args.horizon):
            choices.append(self.choose(pair, states[-1]))
            with torch.no_grad():
                states.append(self.model.rssm(states[-1], F.one_hot(choices[-1][0], self.model.num_actions))[0])
        actions, logits = map(torch.stack, zip(*choices, strict=True))
        return torch.stack(states), actions, logits

    @torch.no_grad()
    def exploration_reward(self, states: Tensor) -> Tensor:
        """r_expl of imagined states (H + 1, B, ...), all of which are the particles."""
        decoder = self.model.decoder
        has_cells = decoder.side == CELL  # the original's latents have no part for each cell
        extract = decoder.masked_latents if self.args.masked_latents and has_cells else decoder.extract
        objects = extract(states.flatten(0, 1), self.explored)
        return object_entropy(objects, self.args.neighbours).view(states.shape[:2])[1:]

    def behaviour_loss(self, pair: ActorCritic, starts: Tensor) -> dict[str, Tensor]:
        states, actions, logits = self.imagine(pair, starts)
        with torch.no_grad():
            if pair is self.explorer:  # centred and endless, so that neither living nor dying pays by itself
                rewards = self.exploration_reward(states)
                mean = self.reward_mean(rewards.mean())
                std = self.reward_std(rewards.std(correction=0))
                rewards = (rewards - mean) / (std + 1e-8)
                goes_on = torch.ones_like(rewards)
            else:
                rewards, goes_on = self.model.outcome(states[:-1], actions)
                goes_on = goes_on.sigmoid()
        return pair.loss(states, actions, logits, rewards, goes_on)

    def get_extra_state(self) -> dict[str, Any] | None:  # so that a checkpoint carries its detector
        return self.detector_file

    def set_extra_state(self, state: dict[str, Any] | None) -> None:
        self.detector_file = state


# ---------------------------------------------------------------------------------------------------------- Algorithm 1

Phase = Literal["warming up", "exploring", "on task"]  # the first two make up pre-training


class Player:
    """A policy for `hunter_env` that carries each game's state from frame to frame."""

    def __init__(self, agent: Agent, pair: ActorCritic | None) -> None:
        self.agent, self.pair = agent, pair
        self.memory: list[Tensor] = []  # the last state and one-hot action

    @torch.no_grad()
    def __call__(self, frames: np.ndarray) -> np.ndarray:
        model = self.agent.model
        e = model.encode(torch.from_numpy(frames).to(self.agent.device))
        if not self.memory:
            self.memory = [e.new_zeros(len(e), *model.rssm.state_shape), e.new_zeros(len(e), model.num_actions)]
        last_state, last_action = (x.to(e.device) for x in self.memory)
        state, _ = model.rssm(last_state, last_action, e)
        action, _ = self.agent.choose(self.pair, state)
        self.memory = [state, F.one_hot(action, model.num_actions)]
        return action.cpu().numpy()

    def restart(self, done: np.ndarray) -> None:
        for x in self.memory:
            x[np.flatnonzero(done)] = 0

    def drop(self, _before: np.ndarray, _after: np.ndarray, done: np.ndarray) -> None:
        """In evaluation, a game leaves the batch when its episode ends."""
        self.memory = [x[np.flatnonzero(~done)] for x in self.memory if not done.all()]


class Replay:
    """One stream of compressed steps for each game. Windows run across episodes, so that short ones are not lost."""

    STEP = np.dtype(  # a frame with what led to it
        [
            ("frame", np.uint8, (FRAME, FRAME, 3)),
            ("masks", np.uint8, (GRID, GRID)),
            ("action", np.int64),
            ("reward", np.float32),
            ("terminal", bool),
            ("first", bool),
        ]
    )

    def __init__(self, num_envs: int, capacity: int, rehearsal: float = 0.0) -> None:
        self.streams: list[deque[bytes]] = [deque(maxlen=capacity // num_envs) for _ in range(num_envs)]
        self.earlier: list[deque[bytes]] = []  # the streams that were set aside
        self.rehearsal = rehearsal  # their share of a batch

    def add(self, envs: np.ndarray, **fields: Any) -> None:
        steps = np.zeros(len(envs), self.STEP)
        for name, values in fields.items():
            steps[name] = values
        for env, step in zip(envs, steps, strict=True):
            self.streams[env].append(zlib.compress(step.tobytes(), 1))

    def sample(self, size: int, length: int, device: torch.device) -> dict[str, Tensor]:
        """Windows, each field as (length, size, ...)."""
        rehearsed = round(self.rehearsal * size) if self.earlier else 0
        games = torch.randint(len(self.streams), (size,)).tolist()
        streams = [self.earlier[i] for i in games[:rehearsed]] + [self.streams[i] for i in games[rehearsed:]]
        starts = [int(torch.randint(len(stream) - length + 1, ())) for stream in streams]
        packed = [stream[start + t] for t in range(length) for stream, start in zip(streams, starts, strict=True)]
        steps = np.frombuffer(b"".join(map(zlib.decompress, packed)), self.STEP).reshape(length, size)
        return {name: torch.from_numpy(steps[name].copy()).to(device) for name in self.STEP.names or ()}

    def clear(self, set_aside: bool = False) -> None:
        self.earlier = [stream.copy() for stream in self.streams] if set_aside else []
        for stream in self.streams:
            stream.clear()

    def state_dict(self) -> dict[str, Any]:
        streams = self.streams + self.earlier
        data = np.frombuffer(bytearray().join(itertools.chain(*streams)), np.uint8)
        return {"data": torch.from_numpy(data), "sizes": [list(map(len, stream)) for stream in streams]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        data = io.BytesIO(state["data"].numpy())
        self.earlier = [deque() for _ in state["sizes"][len(self.streams) :]]
        for stream, sizes in zip(self.streams + self.earlier, state["sizes"], strict=True):
            stream.extend(map(data.read, sizes))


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

    def update(self, batch: dict[str, Tensor], phase: Phase) -> None:
        """The model learns from the batch, and the phase's actor-critics by imagining on from its states."""
        terms, states = self.agent.model.loss(batch, on_task=phase == "on task")
        self.step("model", self.agent.model, terms)
        starts = states[~batch["terminal"]]
        starts = starts[torch.randperm(len(starts))[: self.args.num_starts]]
        learning = {"warming up": [], "exploring": list(self.pairs), "on task": ["task"]}[phase]
        for name in learning:
            self.step(name, self.pairs[name], self.agent.behaviour_loss(self.pairs[name], starts))

    def scale_learning_rates(self, factor: float) -> None:
        model, *pairs = self.optimizer.param_groups
        model["lr"] = factor * self.args.learning_rate
        for pair in pairs:
            pair["lr"] = factor * self.args.policy_lr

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


def phase_ends(args: Args) -> tuple[int, int, int]:
    """The steps at which the warm-up, pre-training and the run end. Dreamer has no pre-training."""
    shares = args.warmup_share, 0 if args.method == "dreamer" else args.pretrain_share, 1
    warmup, pretraining, total = (round(x * args.total_timesteps) // args.num_envs * args.num_envs for x in shares)
    return warmup, pretraining, total


def phase_at(args: Args, step: int) -> Phase:
    warmup_end, pretrain_end, _ = phase_ends(args)
    if step < warmup_end:
        return "warming up"
    return "exploring" if step < pretrain_end else "on task"


def replay_emptied_at(args: Args) -> int:
    """The step at which the replay starts afresh, or 0 for never."""
    warmup_end, pretrain_end, total = phase_ends(args)
    if args.keep_replay:
        return 0
    if args.method == "dreamer" and args.rehearsal and min(warmup_end, total - warmup_end) >= args.learning_starts:
        return warmup_end  # it has no pre-training, so it rehearses its warm-up
    return pretrain_end


def begin_episodes(player: Player, games: hunter_env.Episodes, replay: Replay) -> np.ndarray:
    frames = games.reset()
    player.memory = []
    replay.add(np.arange(len(frames)), frame=frames, masks=player.agent.label(frames), first=True)
    return frames


def play_step(player: Player, games: hunter_env.Episodes, replay: Replay, frames: np.ndarray) -> np.ndarray:
    """Act once in every game and remember it. Returns the next frames."""
    action = player(frames)
    frames, reward, terminated, truncated, info = games.step(action)
    done = terminated | truncated
    ended = np.flatnonzero(done)
    reached = frames.copy()  # a game that ended already shows its next episode
    for env in ended:
        reached[env] = info["final_obs"][env]
    masks = player.agent.label(reached)
    replay.add(np.arange(len(frames)), frame=reached, masks=masks, action=action, reward=reward, terminal=terminated)
    if done.any():
        replay.add(ended, frame=frames[ended], masks=player.agent.label(frames[ended]), first=True)
        player.restart(done)
    return frames


def train(args: Args) -> dict[str, Any]:
    """Train, resume or (with --eval-only) just evaluate the run that `parse_args` described. Returns its result."""
    if not args.eval_env_ids:
        raise ValueError("make the Args with parse_args, which applies the preset and checks them")
    device, earlier = pick_device(args.device), earlier_run(args)
    if earlier and earlier["kind"] == "result" and not args.eval_only:
        if earlier["args"]["detector"] != args.detector:
            find_detector(args)  # it must be the same one, in a new place
        print(f"{args.run_dir} is finished. To evaluate it again, add --eval-only.")
        return earlier
    torch.manual_seed(args.seed)
    agent = make_agent(args).to(device)
    if args.eval_only:
        return evaluate_checkpoint(args, agent)
    if args.preset == "paper" and device.type == "cpu":
        print("The paper preset needs a GPU. On a CPU, use --preset quick.", flush=True)

    _, pretrain_end, total = phase_ends(args)
    games = hunter_env.Episodes(args.env_id, args.num_envs, total, args.seed, Path(args.run_dir, "stats.jsonl"))
    learner, player = Learner(args, agent), Player(agent, None)
    replay, emptied_at = Replay(args.num_envs, args.buffer_size, args.rehearsal), replay_emptied_at(args)
    parts = {"agent": agent, "optimizer": learner.optimizer, "games": games, "replay": replay}
    with contextlib.closing(games), Run(args, total, earlier, **parts) as run:
        player.memory = run.kept.get("memory", [])
        frames = run.kept["frames"].numpy() if games.under_way else begin_episodes(player, games, replay)
        while games.steps < total:
            before = games.steps
            phase = phase_at(args, before)

            # Act and remember (lines 6-8, 23-25).
            player.pair = {"warming up": None, "exploring": agent.explorer, "on task": agent.task}[phase]
            frames = play_step(player, games, replay, frames)

            # Learn, once the replay holds enough (lines 9-13, 26-29).
            if args.anneal_lr:
                learner.scale_learning_rates(min(1, 2 * (1 - before / total)))
            collected = games.steps - emptied_at if before >= emptied_at else games.steps
            if collected >= args.learning_starts:
                for _ in range(games.steps // args.train_frequency - before // args.train_frequency):
                    learner.update(replay.sample(args.batch_size, args.batch_length, device), phase)

            # Hand over from pre-training to fine-tuning (lines 15-20).
            if games.steps == emptied_at:
                replay.clear(set_aside=args.rehearsal > 0)
            if games.steps == pretrain_end:
                store(run.folder / "pretrained.pt", "pretrained", args, {"agent": agent.state_dict()})
                run.kept["pretraining"] = {"steps": pretrain_end, **score_pretraining(args, agent)}
                frames = begin_episodes(player, games, replay)

            if games.steps == total:
                replay.clear()  # the last checkpoint can do without it
            run.kept |= {"frames": torch.from_numpy(frames), "memory": player.memory}
            record_if_due(run, learner, games)
    return write_findings(run, agent, games)


# ======================================================================================================================
# Nothing below is needed to understand the method: it evaluates, keeps files and reads flags.
# ======================================================================================================================

SCRIPT = Path(__file__).stem
FORMAT = 1  # numbers the layout of every file written here
CODE = hashlib.sha256(Path(__file__).read_text(encoding="utf-8").encode()).hexdigest()[:8]  # tells edits apart
WEIGHTS = Path(hunter_env.__file__).resolve().with_name("ocarl_weights")


# --------------------------------------------------------------------------------------------------- Shortcuts on a CPU


def cpu_convolutions(layers: nn.Sequential, x: Tensor) -> Tensor:
    """`layers(x)` with channels first in memory, where GroupNorm is fastest, and 1x1 convolutions as products."""
    for layer in layers:
        if not isinstance(layer, nn.Conv2d):
            x = layer(x)
        elif layer.kernel_size == (1, 1) and layer.bias is not None:
            weight = layer.weight.flatten(1).expand(len(x), -1, -1)
            x = torch.baddbmm(layer.bias[:, None], weight, x.flatten(2)).unflatten(2, x.shape[2:])
        else:
            x = F.conv2d(x, layer.weight.contiguous(), layer.bias, layer.stride, layer.padding).contiguous()
    return x


# -------------------------------------------------------------------------------------------------- Around the training


def make_agent(args: Args) -> Agent:
    """A new agent, or the one from --pretrained (line 19). A run that has begun keeps its checkpoint's detector."""
    num_actions = hunter_env.count_actions(args.env_id, *args.eval_env_ids)
    checkpoint = Path(args.run_dir, "checkpoint.pt")
    for env_id in args.eval_env_ids:
        if hunter_env.is_hunter(env_id) != hunter_env.is_hunter(args.env_id):
            raise SystemExit(f"a world model of {args.env_id} cannot play {env_id}")
    if args.pretrained and checkpoint.exists():
        return Agent(args, num_actions, load(checkpoint, "checkpoint")["agent"]["_extra_state"])
    if not args.pretrained:
        needed = args.detector or not (hunter_env.is_hunter(args.env_id) or args.method == "dreamer")
        path = None if args.detector == "shipped" else args.detector
        return Agent(args, num_actions, find_detector(replace(args, detector=path)) if needed else None)
    saved = load(Path(args.pretrained), "pretrained")
    hunter_env.count_actions(saved["args"]["env_id"], args.env_id)
    for name in ("method", "model", "reward_bins", "detector", "env_id"):
        was, now = getattr(stored_args(saved), name), getattr(args, name)
        if hunter_env.game_of(was) != hunter_env.game_of(now) if name == "env_id" else was != now:
            raise SystemExit(f"{args.pretrained} was trained with {flag(name)} {was}, and cannot serve for {now}")
    agent = Agent(args, num_actions, saved["agent"]["_extra_state"])
    agent.load_state_dict(saved["agent"])
    return agent


def explored_slots(args: Args, names: list[str], default: list[str]) -> list[int]:
    """The slots that --explore names, by name or by number."""
    asked = set(args.explore.split(",") if args.explore else default)
    objects = list(enumerate(names))[1:]
    if unknown := asked - {x for k, name in objects for x in (str(k), name)}:
        known = ", ".join(f"{k} ({name})" for k, name in objects)
        raise SystemExit(f"--explore {min(unknown)} is none of the objects' slots: {known}")
    return [k for k, name in objects if {name, str(k)} & asked]


def detector_id(agent: Agent) -> str | None:
    return (getattr(agent, "detector_file", None) or {}).get("id")


def record_if_due(run: "Run", learner: Learner, games: hunter_env.Episodes) -> None:
    """Log and save every few hundred steps, and evaluate when it is time to."""
    args, curves = run.args, run.kept.setdefault("eval_curves", {})
    before = games.steps - args.num_envs
    evaluating = games.steps == run.total or games.steps // args.eval_every > before // args.eval_every
    if not (evaluating or run.stop_signal or games.steps - run.step >= min(256, args.save_every)):
        return
    scalars = learner.mean_losses()
    if evaluating and all(map(math.isfinite, scalars.values())):
        for env_id, score in evaluate(args, learner.agent, final=False).items():
            scalars[f"eval/{env_id}"] = score["return_mean"]
            curves.setdefault(env_id, []).append([games.steps, score["return_mean"]])
        if hunter_env.is_hunter(args.env_id):
            episodes = math.ceil((args.eval_episodes or hunter_env.default_episodes(args.env_id)) / 5)
            predicted = score_rewards(learner.agent, args.env_id, episodes)
            scalars |= {f"predicted_reward/{event}": x["predicted"] for event, x in predicted.items()}
        run.writer.add_image("model", draw_model(learner.agent, args.env_id), games.steps, dataformats="HWC")
    run.advance(games.steps, scalars | games.scalars())


def write_findings(run: "Run", agent: Agent, games: hunter_env.Episodes) -> dict[str, Any]:
    masks = "detector" if agent.detector else "true grid"
    findings = {
        "masks": "none" if run.args.method == "dreamer" else masks,
        "eval": evaluate(run.args, agent, videos=run.folder / "videos"),
        "eval_curves": run.kept["eval_curves"],
        "pretraining": run.kept.get("pretraining"),
        "detector_id": detector_id(agent),
    }
    return write_result(run.folder, run.args, run.total, run.seconds, findings | games.summary())


# ----------------------------------------------------------------------------------------------------------- Evaluation

REWARD_STEPS = 16  # of each episode in which the reward head is scored
FILMED = 5  # episodes in a GIF
FILMED_STEPS = 40  # of each episode in the explorer's


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Repeatable, and leaves the training's random numbers untouched. FOCUS draws them all on the CPU."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


@aside()
def evaluate(args: Args, agent: Agent, final: bool = True, videos: Path | None = None) -> dict[str, Any]:
    """Play the evaluation tasks with the task actor. At the end, also draw the model and score its masks."""
    scores = {}
    for env_id in args.eval_env_ids:
        episodes = math.ceil((args.eval_episodes or hunter_env.default_episodes(env_id)) / (1 if final else 5))
        gif = videos / gif_name(args, env_id) if videos and args.capture_video else None
        with aside():
            player = Player(agent, agent.task)
            scores[env_id] = hunter_env.evaluate(player, env_id, episodes, gif=gif, watch=player.drop)
        if videos and hunter_env.is_hunter(env_id) and args.method != "dreamer":
            scores[env_id]["iou"] = score_masks(agent, env_id, episodes)
        if videos and hunter_env.is_hunter(env_id):
            scores[env_id]["rewards"] = score_rewards(agent, env_id, episodes)
            scores[env_id]["pixel_error"] = score_pixels(agent, env_id, episodes)
    if videos:
        videos.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(draw_model(agent, args.eval_env_ids[0])).save(videos.parent / "model.png")
        print(hunter_env.beside_references(scores))
    return scores


def watch_and_predict(agent: Agent, frames: np.ndarray, actions: np.ndarray, seen: int) -> Tensor:
    """The states (T, B, ...) of a model that is shown some episodes' first `seen` frames, and then only actions."""
    pixels, moves = torch.from_numpy(frames[:seen]).to(agent.device), torch.from_numpy(actions).to(agent.device)
    states = list(agent.model.observe(pixels, moves[:seen], torch.zeros_like(moves[:seen], dtype=torch.bool))[0])
    for action in F.one_hot(moves, agent.model.num_actions)[seen:]:
        states.append(agent.model.rssm(states[-1], action)[0])
    return torch.stack(states)


@aside()
def score_masks(agent: Agent, env_id: str, episodes: int) -> dict[str, Any]:
    """IoU with the true grid in random play: with the frame in view, and 1 and 5 steps on from five frames seen."""
    frames, actions, running = hunter_env.record_random_play(env_id, episodes, hunter_env.MAX_STEPS)
    kinds, truth = hunter_env.HUNTER_KINDS, hunter_env.read_grids(frames)
    kind_of_slot = np.array([kinds.index(name) if name in kinds else 0 for name in agent.names])

    def guess(actions: np.ndarray, seen: int) -> np.ndarray:
        slots = np.zeros((len(actions), episodes, GRID, GRID), np.int64)
        for some in np.array_split(np.arange(episodes), math.ceil(episodes / 50)):
            for t, states in enumerate(watch_and_predict(agent, frames[:seen, some], actions[:, some], seen)):
                masks = agent.model.decoder(states)[0].exp().unflatten(2, (FRAME // agent.model.decoder.side, -1))
                slots[t, some] = F.adaptive_avg_pool2d(masks, GRID).argmax(1).cpu().numpy()
        return kind_of_slot[slots]

    shuffled = np.concatenate([actions[:5], np.roll(actions[5:10], 1, axis=1)])  # another episode's actions
    ahead = {"open_loop": guess(actions[:10], 5), "shuffled": guess(shuffled, 5), "repeated": truth[[4] * 10]}
    scores = {"posterior": hunter_env.overlap(guess(actions, len(actions)), truth, running)}
    for (name, grids), t in itertools.product(ahead.items(), (5, 9)):
        scores[f"{name}_{t - 4}"] = hunter_env.overlap(grids[[t]], truth[[t]], running[[t]])
    return scores


@aside()
def score_pixels(agent: Agent, env_id: str, episodes: int) -> dict[str, Any]:
    """Each kind's root mean squared error, of 255, in the fifth frame, which the model sees, and the next, imagined."""
    frames, actions, running = hunter_env.record_random_play(env_id, episodes, 6)
    errors = np.zeros((2, episodes, GRID, GRID))
    for some in np.array_split(np.arange(episodes), math.ceil(episodes / 50)):
        for t, states in enumerate(watch_and_predict(agent, frames[:, some], actions[:, some], 5)[4:]):
            masks, colours = agent.model.decoder.paint(states)
            squares = (255 * (masks * colours).sum(1).cpu().numpy() - frames[4 + t, some]) ** 2
            errors[t, some] = squares.reshape(-1, GRID, CELL, GRID, CELL, 3).mean((2, 4, 5))
    truth = hunter_env.read_grids(frames[4:])
    scores: dict[str, dict[str, float]] = {"posterior": {}, "open_loop_1": {}}
    for t, score in enumerate(scores.values()):
        for k, kind in enumerate(hunter_env.HUNTER_KINDS):
            cells = (truth[t] == k) & running[4 + t, :, None, None]
            if cells.any():
                score[kind] = math.sqrt(errors[t, cells].mean())
    return scores


@aside()
def score_rewards(agent: Agent, env_id: str, episodes: int) -> dict[str, Any]:
    """What the reward head expects of the actions that eat a cow, walk into a zombie or shoot one, in random play."""
    played = hunter_env.record_random_play(env_id, episodes, REWARD_STEPS)
    predictions: dict[str, list[Tensor]] = {}
    for some in np.array_split(np.arange(episodes), math.ceil(episodes / 50)):
        pixels, actions, alive = (x[:, some] for x in played)
        states = watch_and_predict(agent, pixels, actions, REWARD_STEPS)[alive]
        for event, happens in hunter_env.action_events(pixels[alive]).items():
            state, action = (torch.from_numpy(x).to(agent.device) for x in happens.nonzero())
            if len(state):
                predictions.setdefault(event, []).append(agent.model.outcome(states[state], action)[0])
    found = {event: torch.cat(rewards) for event, rewards in predictions.items()}
    return {event: {"predicted": x.mean().item(), "count": len(x)} for event, x in found.items()}


@aside()
def score_pretraining(args: Args, agent: Agent) -> dict[str, Any]:
    """The task actor's return before fine-tuning, and how the explorer compares with uniform actions."""
    episodes, task = args.eval_episodes or hunter_env.default_episodes(args.env_id), Player(agent, agent.task)
    scores = {"eval": {args.env_id: hunter_env.evaluate(task, args.env_id, episodes, watch=task.drop)}}
    if args.capture_video:
        film_explorer(agent, args.env_id, Path(args.run_dir, "videos", "explorer.gif"))
    if hunter_env.is_hunter(args.env_id):
        explorer = Player(agent, agent.explorer)
        scores["interactions"] = hunter_env.count_interactions(explorer, args.env_id, episodes, explorer.drop)
    if agent.explorer:
        frames, actions, running = hunter_env.record_random_play(args.env_id, episodes, args.batch_length)
        means = []
        for some in np.array_split(np.arange(episodes), math.ceil(episodes / args.batch_size)):
            starts = watch_and_predict(agent, frames[:, some], actions[:, some], len(frames))[running[:, some]]
            starts = starts[torch.randperm(len(starts))[: args.num_starts]]
            states = torch.cat([agent.imagine(pair, starts)[0] for pair in (agent.explorer, None)], 1)  # one set
            means.append([half.mean().item() for half in agent.exploration_reward(states).chunk(2, 1)])
        ours, uniform = np.array(means).T
        scores["imagined_reward"] = {"explorer": ours.mean().item(), "uniform": uniform.mean().item()}
        scores["imagined_reward"]["gap_se"] = ((ours - uniform).std() / max(1, len(means) - 1) ** 0.5).item()
    return scores


@aside()
def film_explorer(agent: Agent, env_id: str, gif: Path) -> None:
    """The start of some unseen episodes: each frame beside the masks that the model predicts from its state."""
    reel = []
    with contextlib.closing(hunter_env.make_env(env_id)) as env:
        for episode in range(FILMED):
            player = Player(agent, agent.explorer)
            frame, _info = env.reset(seed=hunter_env.EVAL_SEED + episode)
            for _step in range(FILMED_STEPS):
                (action,) = player(frame[None].copy())
                state, _action = player.memory
                masks, _colours = agent.model.decoder.paint(state)
                reel.append(beside_masks(frame[None], masks[..., 0].argmax(1).cpu().numpy())[0])
                frame, _reward, terminated, truncated, _info = env.step(int(action))
                if terminated or truncated:
                    break
    hunter_env.save_gif(reel, gif)


def beside_masks(frames: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Each frame, and on its right the same with the predicted objects in colour."""
    colours = np.array([(0, 0, 0), (230, 97, 0), (0, 114, 178), (0, 158, 115), (204, 121, 167)], np.uint8)
    painted = np.where(masks[..., None] > 0, colours[1 + (masks - 1) % (len(colours) - 1)], frames // 2)
    return np.concatenate([frames, painted], 2)


@aside()
def draw_model(agent: Agent, env_id: str) -> np.ndarray:
    """Rows: ten real frames; the model's, five reconstructed and five imagined; and each slot's masked colours."""
    frames, actions, running = hunter_env.record_random_play(env_id, 4, 10)
    longest = [running.sum(0).argmax()]
    states = watch_and_predict(agent, frames[:, longest], actions[:, longest], 5)[:, 0]
    masks, colours = agent.model.decoder.paint(states)
    slots = (255 * masks * colours).cpu().numpy()  # (10, K, 64, 64, 3)
    tiles = np.concatenate([frames[:, longest], slots.sum(1, keepdims=True), slots], 1).clip(0, 255).astype(np.uint8)
    columns = np.pad(tiles, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=255).reshape(10, -1, FRAME + 2, 3)
    return np.hstack([*columns[:5], np.full_like(columns[0][:, :8], 255), *columns[5:]])


def gif_name(args: Args, env_id: str) -> str:
    name = hunter_env.file_name(env_id)
    is_shared = sum(hunter_env.file_name(other) == name for other in args.eval_env_ids) > 1
    return f"{hunter_env.distinct_name(env_id) if is_shared else name}.gif"


def evaluate_checkpoint(args: Args, agent: Agent) -> dict[str, Any]:
    checkpoint = load(checkpoint_path(args), "checkpoint")
    agent.load_state_dict(checkpoint["agent"])
    asked = asdict(replace(args, device="", run_dir="", capture_video=False))  # each question gets a folder of its own
    folder = Path(args.run_dir, "eval", f"step-{checkpoint['step']}__{fingerprint(asked)}")
    scores = evaluate(args, agent, videos=folder / "videos")
    if args.capture_video:
        print(f"Wrote GIFs into {folder / 'videos'}")
    findings = {
        "eval": scores,
        "detector_id": detector_id(agent),
        "started_from": checkpoint["kept"].get("started_from"),
    }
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


def load_checkpoint(path: str | Path) -> dict[str, Any]:
    """`path` is a run's folder or the file itself."""
    return load(Path(path, "checkpoint.pt") if Path(path).is_dir() else Path(path), "checkpoint")


def stored_args(contents: dict[str, Any]) -> Args:
    """The settings in a file. A flag that is newer than the file takes its default."""
    known = vars(Args())
    if gone := [f"{flag(name)} {value}" for name, value in contents["args"].items() if name not in known]:
        hunter_env.warn(f"The run was made with {', '.join(gone)}, which {SCRIPT}.py no longer has: it is ignored.")
    return Args(**{name: value for name, value in contents["args"].items() if name in known})


def checkpoint_path(args: Args) -> Path:
    return Path(args.run_dir, "checkpoint.pt")


def find_detector(args: Args) -> dict[str, Any]:
    """The contents of the detector's file. A run that has begun keeps the copy in its checkpoint."""
    game, checkpoint = hunter_env.game_of(args.env_id), checkpoint_path(args)
    path = Path(args.detector or WEIGHTS / f"{game.lower()}.pt")
    games = set()  # those for which it may be used without --trust-detector
    if checkpoint.exists():
        found = load(checkpoint, "checkpoint")["agent"]["_extra_state"]
        games.add(game)
        if args.detector and path.exists() and not args.eval_only and load(path, "detector")["id"] != found["id"]:
            raise SystemExit(f"--detector {path} has changed since {args.run_dir} began: choose another --run-dir")
    elif not args.detector and (source := getattr(args, "init_from", None)):
        found = load_checkpoint(source)["agent"]["_extra_state"]
    elif args.detector or path.exists():
        found = load(path, "detector")
    else:
        folder = f"runs/detector-{hunter_env.file_name(game)}"
        command = shlex.join(["python", "space_pretrain.py", "--env-id", args.env_id, "--run-dir", folder])
        raise SystemExit(f"no detector ships for {game}: run `{command}`, then add `--detector {folder}/detector.pt`")

    if found["game"] and not args.trust_detector:
        made_for = hunter_env.game_of(found["args"]["env_id"])
        for env_id in (args.env_id, *args.eval_env_ids):
            if hunter_env.game_of(env_id) not in games | {made_for}:
                raise SystemExit(
                    f"the detector {args.detector or 'in use'} was made for {made_for}, not {env_id}: "
                    "train another with space_pretrain.py or, if the sprites are the same, add --trust-detector"
                )
    return found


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

FIRST_PRESETS: dict[str, dict[str, Any]] = {  # as at commit 5060b85, whose files have no `preset_values`
    "quick": {
        "model": "grid",
        "total_timesteps": 64_000,
        "pretrain_share": 0.7,
        "warmup_share": 0.4,
        "learning_starts": 1024,
        "train_frequency": 16,
        "num_envs": 16,
        "batch_size": 8,
        "batch_length": 8,
        "num_starts": 64,
        "horizon": 4,
        "learning_rate": 3e-3,
        "policy_lr": 2e-3,
        "gamma": 0.9,
        "gae_lambda": 0.6,
        "ent_coef": 0.015,
        "head_coef": 40.0,
        "eval_every": 6400,
    },
}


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


def fine_tuning_defaults(argv: list[str] | None, source: str, run_dir: str) -> Args:
    """The settings in a pretrained.pt or, if that has gone, those of the one run that this command began from it."""
    if not Path(source).exists():
        begun = []
        for folder in [Path(run_dir)] if run_dir else Path("runs").glob(f"*__{SCRIPT}__*__*__*"):
            if (folder / "checkpoint.pt").exists():
                saved = replace(stored_args(load_checkpoint(folder)), run_dir=str(folder))
                asked = read_flags(argv, saved)
                asked.env_id = hunter_env.canonical_id(asked.env_id)
                if run_dir or not changes(asked, saved):
                    begun.append(saved)
        if len(begun) > 1:
            raise SystemExit(f"{source} has gone, and several runs began from it: name one with --run-dir")
        if begun:
            return begun[0]
    saved = stored_args(load(Path(source), "pretrained"))
    _, pretraining, total = phase_ends(saved)
    base = Args(preset=saved.preset, **PRESETS[saved.preset])
    base = replace(base, **changes(saved, base))
    return replace(base, total_timesteps=total - pretraining or total, pretrain_share=0.0, warmup_share=0.0)


def apply_preset(argv: list[str] | None, preset: Any, values: dict[str, Any]) -> Args:
    """The flags, over a preset with these values or over the settings in --pretrained."""
    base = Args(preset=preset, preset_values=values, **values)
    given = read_flags(argv, base)
    if given.pretrained and not given.eval_only:
        base = fine_tuning_defaults(argv, given.pretrained, given.run_dir)
    args = read_flags(argv, base)
    args.env_id = hunter_env.canonical_id(args.env_id)
    args.run_dir = args.run_dir or default_folder(args, base, args.env_id, SCRIPT, args.preset, args.seed)
    return args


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
    """Flags override the preset or, with --pretrained or --eval-only, the saved settings."""
    given = read_flags(argv, Args())
    values = PRESETS[given.preset]
    if given.preset == "quick" and given.warmup_share >= values["pretrain_share"]:  # leave the explorer time to learn
        values = values | {"pretrain_share": FIRST_PRESETS["quick"]["pretrain_share"]}
    args = keep_begun_preset(argv, apply_preset(argv, given.preset, values))
    if args.eval_only:
        saved = stored_args(load(checkpoint_path(args), "checkpoint"))
        args = read_flags(argv, replace(saved, run_dir=args.run_dir, device="auto", capture_video=False, track=False))
        args.env_id = hunter_env.canonical_id(args.env_id)
    args.eval_env_ids = hunter_env.evaluation_ids(args.env_id, args.eval_env_ids)

    if args.reward_bins and (args.reward_bins < 3 or args.reward_bins % 2 == 0):
        raise SystemExit(
            f"--reward-bins {args.reward_bins} must be 0 or, so that one bin is no reward, odd and above 1"
        )
    _, pretraining, total = phase_ends(args)
    windows = f"a window in each game (--num-envs {args.num_envs} x --batch-length {args.batch_length})"
    if args.batch_length < 2 or args.batch_size * args.batch_length > 16_384 or args.num_envs > 4096:
        raise SystemExit("--batch-length must be 2 or more, a batch at most 16,384 steps and --num-envs at most 4,096")
    if (particles := min(args.num_starts, args.batch_size * args.batch_length) * (args.horizon + 1)) > 32_768:
        raise SystemExit(f"--num-starts and --horizon make {particles:,} imagined states; the limit is 32,768")
    for name in ("learning_starts", "buffer_size"):
        if getattr(args, name) < args.num_envs * args.batch_length:
            raise SystemExit(f"{flag(name)} {getattr(args, name)} is too few steps for {windows}")
    if args.warmup_share > args.pretrain_share or (args.pretrained and args.pretrain_share):
        raise SystemExit("--warmup-share cannot exceed --pretrain-share, and with --pretrained both must be 0")
    if (shortest := min(filter(None, (pretraining, total - pretraining)), default=0)) < args.learning_starts:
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
