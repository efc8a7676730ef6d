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
import io
import itertools
import json
import math
import os
import platform
import re
import shlex
import sys
import threading
import time
import zipfile
import zlib
from collections import deque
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
from PIL import Image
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

    method: Literal["focus", "random", "dreamer"] = "focus"  # or: explore at random; or: no objects and no exploration
    detector: File | None = None  # masks from this detector.pt, or the "shipped" one; by default, Hunter's true grid
    pretrained: File | None = None  # only fine-tune, from a run's pretrained.pt and with that run's settings
    explore: str = ""  # the slots in r_expl, such as cow or 1,3; by default zombie and cow, or all that are detected
    model: Literal["paper", "flat", "grid"] = "paper"  # the original's sizes; a small one; a small one for each cell
    reward_bins: Annotated[int, within(int, 0, 1024)] = 0  # an odd number of classes for rewards; 0: squared error
    masked_latents: bool = False  # r_expl weighs each cell's part of a latent by its mask (not in --model paper)
    keep_replay: bool = False  # fine-tune on pre-training's steps too, where the original empties the replay
    rehearsal: Share = 0.0  # or: set those steps aside, and draw just this share of each batch from them

    env_id: str = "Hunter-Z4C4-v0"  # Hunter-ZmCn[-ZmCn...]-v0, Crafter-v0, or module:Id for any Gymnasium game
    preset: Literal["paper", "quick"] = "paper"  # the paper's settings or the laptop recipe; other flags override it
    seed: Annotated[int, within(int, 0)] = 1  # seeds the weights, the games and the actions
    exp_name: str = ""  # a name of your own, for the run's folder and its row in the report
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


@dataclass
class Args(Settings):
    """Train FOCUS. Without --preset, the settings are the original's. The same command again resumes a run."""

    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto takes a GPU with CUDA that works, or else the CPU
    run_dir: File = ""  # the run's folder; by default under runs/, named after the settings
    trust_code: bool = False  # go on with a run although this script or its game has changed since it began
    track: bool = False  # log to Weights & Biases too (pip install wandb)
    wandb_project_name: str = "ocarl"  # its project there
    wandb_entity: str | None = None  # and its team
    trust_detector: bool = False  # use it although it was made for another game, such as one with the same sprites
    save_every: Count = 10_000  # steps between checkpoints, beside the one every 20 seconds
    eval_every: Count = 50_000  # steps between evaluations during training, which play a fifth of --eval-episodes
    eval_env_ids: tuple[str, ...] = ()  # tasks to evaluate on; by default the training task, and Z4C4 for Hunter
    eval_episodes: Annotated[int | None, within(int, 1, 100_000)] = None  # a task, at the end; 500 for Hunter, else 50
    eval_max_steps: Count = hunter_env.MAX_EVAL_STEPS  # a longer episode in evaluation stops the run
    eval_only: bool = False  # evaluate the checkpoint in --run-dir, with its own settings, into its eval/ folder
    capture_video: bool = False  # save GIFs of the explorer and of the final evaluation under videos/
    preset_values: tyro.conf.Suppress[Record | None] = None  # not a flag: the preset as it was when the run began


PRESETS: dict[str, Record] = {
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
        pres_logit, mean, raw_std = self.grid(images).flatten(2).mT.split([1, 5, 5], 2)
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

    def __init__(self, args: Args, num_actions: int, detector_file: Record | None = None) -> None:
        super().__init__()
        self.args, self.detector_file = args, detector_file
        self.detector, self.detector_id = None, detector_file and detector_file["id"]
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

    def get_extra_state(self) -> Record | None:  # so that a checkpoint carries its detector
        return self.detector_file

    def set_extra_state(self, state: Record | None) -> None:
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

    def state_dict(self) -> Record:
        streams = self.streams + self.earlier
        data = np.frombuffer(bytearray().join(itertools.chain(*streams)), np.uint8)
        return {"data": torch.from_numpy(data), "sizes": [list(map(len, stream)) for stream in streams]}

    def load_state_dict(self, state: Record) -> None:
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
        groups: list[Record] = [{"params": agent.model.parameters(), "weight_decay": 1e-6 / args.learning_rate}]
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


def train(args: Args) -> Record:
    """Train, resume or (with --eval-only) just evaluate the run that `parse_args` described. Returns its result."""
    agent, identity = prepare(args)
    if result := result_without_training(args, agent, identity):
        return result

    _, pretrain_end, total = phase_ends(args)
    games = hunter_env.make_episodes(args.env_id, args.num_envs, total, args.seed, args.run_dir)
    learner, player = Learner(args, agent), Player(agent, None)
    replay, emptied_at = Replay(args.num_envs, args.buffer_size, args.rehearsal), replay_emptied_at(args)
    parts = {"agent": agent, "optimizer": learner.optimizer, "games": games, "replay": replay}
    with contextlib.closing(games), open_run(args, identity, total, parts) as run:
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
                    learner.update(replay.sample(args.batch_size, args.batch_length, agent.device), phase)

            # Hand over from pre-training to fine-tuning (lines 15-20).
            if games.steps == emptied_at:
                replay.clear(set_aside=args.rehearsal > 0)
            if games.steps == pretrain_end:
                store(run.folder / "pretrained.pt", "pretrained", args, run.identity | {"agent": agent.state_dict()})
                with aside(args.seed):
                    run.kept["pretraining"] = {"steps": pretrain_end, **score_pretraining(args, agent)}
                frames = begin_episodes(player, games, replay)

            if games.steps == total:
                replay.clear()  # the last checkpoint can do without it
            run.kept |= {"frames": torch.from_numpy(frames), "memory": player.memory}
            record_if_due(run, learner, games)
        return conclude(run, agent, games)


# ======================================================================================================================
# Nothing below is needed to understand the method: it evaluates, keeps files and reads flags.
# ======================================================================================================================

SCRIPT = Path(__file__).stem
FORMAT = 1  # numbers the layout of every file written here
CODE = hunter_env.code_id(__file__)
SAVE_SECONDS = 20  # stopping is killing, so checkpoints are frequent
WEIGHTS = hunter_env.WEIGHTS

# -------------------------------------------------------------------------------------------------- Around the training


def prepare(args: Args) -> tuple[Agent, Record]:
    """A new agent or the one from --pretrained (line 19), and the run's identity."""
    if not args.eval_env_ids:
        raise ValueError("make the Args with parse_args, which applies the preset and checks them")
    num_actions = hunter_env.count_actions(args.env_id, *args.eval_env_ids)
    for env_id in args.eval_env_ids:
        if hunter_env.is_hunter(env_id) != hunter_env.is_hunter(args.env_id):
            raise SystemExit(f"a world model of {args.env_id} cannot play {env_id}")
    source = load_pretrained(args) if is_to_be_read(args, "pretrained", args.pretrained) else {}
    trained = last_checkpoint(args) or source
    detector = trained.get("agent", {}).get("_extra_state")
    if args.detector or not (hunter_env.is_hunter(args.env_id) or args.method == "dreamer"):
        path = shipped_detector(args) if args.detector in (None, "shipped") else args.detector
        detector = find_detector(args, None if args.pretrained else path, detector)
    torch.manual_seed(args.seed)
    agent = Agent(args, num_actions, detector)
    identity = {"code": CODE, "game_code": hunter_env.game_code(args.env_id), "detector_id": agent.detector_id}
    identity = admit(args, identity | (ancestry(source) if source else {}))
    if source:
        agent.load_state_dict(source["agent"])
    return agent.to(pick_device(args.device)), identity


def load_pretrained(args: Args) -> Record:
    source = load(Path(args.pretrained or ""), "pretrained")
    then = stored_args(source)
    hunter_env.count_actions(then.env_id, args.env_id)
    for name, old in changes(then, args).items():
        is_another_game = name == "env_id" and hunter_env.game_of(old) != hunter_env.game_of(args.env_id)
        if is_another_game or name in ("method", "model", "reward_bins", "detector"):
            raise SystemExit(f"{args.pretrained} was trained with {flag(name)} {old}: keep that")
    return source | {"step": phase_ends(then)[1]}


def may_differ(args: Args, name: str, old: Any) -> bool:
    """Whether a setting may differ from a begun run's. A file may move, since it is known by its contents."""
    return name in ("detector", "pretrained") and bool(old and getattr(args, name))


def find_detector(args: Args, path: str | Path | None, carried: Record | None) -> Record:
    """The contents of a detector's file. Trained weights carry theirs, and the file must then be the same."""
    game = hunter_env.game_of(args.env_id)
    if path == shipped_detector(args) and not Path(path).exists() and not carried:
        folder = f"runs/detector-{hunter_env.file_name(game)}"
        command = shlex.join(["python", "space_pretrain.py", "--env-id", args.env_id, "--run-dir", folder])
        raise SystemExit(f"no detector ships for {game}: run `{command}`, then add `--detector {folder}/detector.pt`")
    detector = carried if carried and not is_to_be_read(args, "detector", path) else load(Path(path or ""), "detector")
    if carried and carried["id"] != detector["id"]:
        raise SystemExit(f"{path} is not the detector with which these weights were trained: name that one")
    for env_id in (args.env_id, *args.eval_env_ids):
        if detector["game"] not in (None, hunter_env.game_of(env_id)) and not args.trust_detector:
            advice = "train another with space_pretrain.py or, if the sprites are the same, add --trust-detector"
            raise SystemExit(f"the detector was made for {detector['game']}, not {env_id}: {advice}")
    return detector


def shipped_detector(args: Args) -> Path:
    return WEIGHTS / f"{hunter_env.game_of(args.env_id).lower()}.pt"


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


def result_without_training(args: Args, agent: Agent, identity: Record) -> Record:
    """The result of --eval-only or of a finished run. Nothing if there is training to do."""
    earlier = earlier_run(args)
    if args.eval_only:
        agent.load_state_dict(earlier["agent"])
        findings = identity | {"weights_id": weights_id(earlier["agent"])}
        findings["trained_with"] = changes(stored_args(earlier), args)
        asked = asdict(replace(args, device="", run_dir="", capture_video=False))
        question = hunter_env.fingerprint([asked, findings, *map(hunter_env.game_code, args.eval_env_ids)])
        folder = Path(args.run_dir, "eval", f"step-{earlier['step']}__{question}")
        return write_result(folder, args, earlier["step"], earlier["seconds"], findings | evaluate(args, agent, folder))
    if earlier.get("kind") == "result":
        print(f"{args.run_dir} is finished. To evaluate it again, add --eval-only.")
        return earlier
    if args.preset == "paper" and pick_device(args.device).type == "cpu":
        print("The paper preset takes hours or days on a CPU. For minutes, use --preset quick.", flush=True)
    return {}


def explored_slots(args: Args, names: list[str], default: list[str]) -> list[int]:
    """The slots that --explore names, by name or by number."""
    asked = set(args.explore.split(",") if args.explore else default)
    objects = list(enumerate(names))[1:]
    if unknown := asked - {x for k, name in objects for x in (str(k), name)}:
        known = ", ".join(f"{k} ({name})" for k, name in objects)
        raise SystemExit(f"--explore {min(unknown)} is none of the objects' slots: {known}")
    return [k for k, name in objects if {name, str(k)} & asked]


def record_if_due(run: "Run", learner: Learner, games: hunter_env.Episodes) -> None:
    """Log and save every few hundred steps, and evaluate when it is time to."""
    args, curves = run.args, run.kept.setdefault("eval_curves", {})
    before = games.steps - args.num_envs
    evaluating = games.steps == run.total or games.steps // args.eval_every > before // args.eval_every
    is_overdue = time.monotonic() - run.began > run.seconds + SAVE_SECONDS
    if not (evaluating or is_overdue or games.steps - run.step >= min(256, args.save_every)):
        return
    scalars = learner.mean_losses()
    if evaluating and all(map(math.isfinite, scalars.values())):
        for env_id, score in evaluate(args, learner.agent)["eval"].items():
            scalars[f"eval/{env_id}"] = score["return_mean"]
            curves.setdefault(env_id, []).append([games.steps, score["return_mean"]])
        with aside(args.seed):
            run.writer.add_image("model", draw_model(learner.agent, args.env_id), games.steps, dataformats="HWC")
            if hunter_env.is_hunter(args.env_id):
                predicted = score_rewards(learner.agent, args.env_id, math.ceil(count_episodes(args, args.env_id) / 5))
                scalars |= {f"predicted_reward/{event}": x["predicted"] for event, x in predicted.items()}
    run.advance(games.steps, scalars | games.scalars())


def conclude(run: "Run", agent: Agent, games: hunter_env.Episodes) -> Record:
    findings = run.identity | {"weights_id": weights_id(agent.state_dict()), "eval_curves": run.kept["eval_curves"]}
    findings |= evaluate(run.args, agent, run.folder) | games.summary() | {"pretraining": run.kept.get("pretraining")}
    return write_result(run.folder, run.args, run.total, run.seconds, findings)


# ----------------------------------------------------------------------------------------------------------- Evaluation

REWARD_STEPS = 16  # of each episode in which the reward head is scored
FILMED = 5  # episodes in a GIF
FILMED_STEPS = 40  # of each episode in the explorer's


@contextlib.contextmanager
def aside(seed: int) -> Iterator[None]:
    """Repeatable, and leaves the training's random numbers untouched. FOCUS draws them all on the CPU."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def count_episodes(args: Args, env_id: str) -> int:
    return args.eval_episodes or hunter_env.game_for(env_id).episodes


def play(agent: Agent, **task: Any) -> Record:
    """Score the task's actor. `task` holds the arguments of `hunter_env.evaluate`."""
    player = Player(agent, agent.task)
    with aside(agent.args.seed):
        return hunter_env.evaluate(player, watch=player.drop, **task)


def evaluate(args: Args, agent: Agent, folder: Path | None = None) -> Record:
    """Play the evaluation tasks. With a folder: in full, and also draw the model and score it by Hunter's grid."""
    findings = hunter_env.evaluate_run(lambda **task: play(agent, **task), args, folder)
    if folder is None:
        return findings
    folder.mkdir(parents=True, exist_ok=True)
    with aside(args.seed):
        Image.fromarray(draw_model(agent, args.eval_env_ids[0])).save(folder / "model.png")
        for env_id in filter(hunter_env.is_hunter, args.eval_env_ids):
            score = findings["eval"][env_id]
            if args.method != "dreamer":
                score["iou"] = score_masks(agent, env_id, score["episodes"])
            score["rewards"] = score_rewards(agent, env_id, score["episodes"])
            score["pixel_error"] = score_pixels(agent, env_id, score["episodes"])
    masks = "detector" if agent.detector else "true grid"
    return findings | {"masks": "none" if args.method == "dreamer" else masks}


def record_random_play(env_id: str, episodes: int, steps: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first `steps` frames of unseen episodes, the action before each, and whether the episode still runs.

    All three are indexed [step, episode]. Nothing comes before the first frame, so its action is 0.
    """
    frames = np.zeros((steps, episodes, *hunter_env.FRAME_SHAPE), np.uint8)
    actions, running = np.zeros((steps, episodes), np.int64), np.ones((steps, episodes), bool)
    policy, start = hunter_env.random_policy(hunter_env.count_actions(env_id), seed), hunter_env.evaluation_seed(seed)
    with contextlib.closing(hunter_env.game_for(env_id).make_evaluation_envs(env_id, episodes, start)) as envs:
        frames[0] = envs.reset(seed=start)[0]
        for t in range(1, steps):
            actions[t] = policy(frames[t - 1])
            frames[t], _, terminated, truncated, _ = envs.step(actions[t])
            running[t] = running[t - 1] & ~terminated & ~truncated
    return frames, actions, running


def overlap(guess: np.ndarray, truth: np.ndarray, counts: np.ndarray) -> Record:
    """Kind -> the intersection over union of Hunter grids (T, N, 8, 8), pooled, with its standard error over the N."""
    scores: Record = {}
    for kind, name in enumerate(hunter_env.HUNTER_KINDS[1:], 1):
        a, b = ((grids == kind) & counts[..., None, None] for grids in (guess, truth))
        both, either = (a & b).sum((0, 2, 3)), (a | b).sum((0, 2, 3))
        if either.any():
            iou = both.sum() / either.sum()
            scores[name] = {"mean": float(iou), "se": float(np.linalg.norm(both - iou * either) / either.sum())}
    return scores


def action_events(frames: np.ndarray) -> dict[str, np.ndarray]:
    """Hunter frames -> for `cow`, `zombie` and `hit`, the actions (N, 9) that would eat, walk into or shoot one."""
    cells = hunter_env.read_grids(frames).reshape(-1, CELLS)
    here, zombies = (cells == hunter_env.HUNTER).argmax(1), cells == hunter_env.ZOMBIE
    ahead = np.take_along_axis(cells, hunter_env.NEIGHBOUR[here], 1)  # (N, direction)
    events = {name: np.zeros((len(cells), hunter_env.NUM_ACTIONS), bool) for name in ("cow", "zombie", "hit")}
    events["cow"][:, hunter_env.MOVE : hunter_env.SHOOT] = ahead == hunter_env.COW
    events["zombie"][:, hunter_env.MOVE : hunter_env.SHOOT] = ahead == hunter_env.ZOMBIE
    events["hit"][:, hunter_env.SHOOT :] = (hunter_env.RAYS[here] & zombies[:, None]).any(2)
    return events


def count_interactions(policy: hunter_env.Policy, env_id: str, episodes: int, seed: int, watch: Any) -> Record:
    """What a policy does to Hunter's objects in unseen episodes: means per episode."""
    totals = dict.fromkeys(("steps", "cows_eaten", "zombies_shot", "cells_visited"), 0)
    visited = np.zeros((0, GRID, GRID), bool)

    def count(before: np.ndarray, after: np.ndarray, done: np.ndarray) -> None:
        nonlocal visited
        was, now = hunter_env.read_grids(before), hunter_env.read_grids(after)
        visited = (visited if len(visited) else was == hunter_env.HUNTER) | (now == hunter_env.HUNTER)
        gone = [(was == kind).sum() - (now == kind).sum() for kind in (hunter_env.COW, hunter_env.ZOMBIE)]
        for name, more in zip(totals, [len(done), *gone, visited[done].sum()], strict=True):
            totals[name] += int(more)
        visited = visited[~done]
        watch(before, after, done)

    hunter_env.evaluate(policy, env_id, episodes, seed, watch=count)
    return {name: total / episodes for name, total in totals.items()}


def watch_and_predict(agent: Agent, frames: np.ndarray, actions: np.ndarray, seen: int) -> Tensor:
    """The states (T, B, ...) of a model that is shown some episodes' first `seen` frames, and then only actions."""
    pixels, moves = torch.from_numpy(frames[:seen]).to(agent.device), torch.from_numpy(actions).to(agent.device)
    states = list(agent.model.observe(pixels, moves[:seen], torch.zeros_like(moves[:seen], dtype=torch.bool))[0])
    for action in F.one_hot(moves, agent.model.num_actions)[seen:]:
        states.append(agent.model.rssm(states[-1], action)[0])
    return torch.stack(states)


def score_masks(agent: Agent, env_id: str, episodes: int) -> Record:
    """IoU with the true grid in random play: with the frame in view, and 1 and 5 steps on from five frames seen."""
    frames, actions, running = record_random_play(env_id, episodes, hunter_env.MAX_STEPS, agent.args.seed)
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
    scores = {"posterior": overlap(guess(actions, len(actions)), truth, running)}
    for (name, grids), t in itertools.product(ahead.items(), (5, 9)):
        scores[f"{name}_{t - 4}"] = overlap(grids[[t]], truth[[t]], running[[t]])
    return scores


def score_pixels(agent: Agent, env_id: str, episodes: int) -> Record:
    """Each kind's root mean squared error, of 255, in the fifth frame, which the model sees, and the next, imagined."""
    frames, actions, running = record_random_play(env_id, episodes, 6, agent.args.seed)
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


def score_rewards(agent: Agent, env_id: str, episodes: int) -> Record:
    """What the reward head expects of the actions that eat a cow, walk into a zombie or shoot one, in random play."""
    played = record_random_play(env_id, episodes, REWARD_STEPS, agent.args.seed)
    predictions: dict[str, list[Tensor]] = {}
    for some in np.array_split(np.arange(episodes), math.ceil(episodes / 50)):
        pixels, actions, alive = (x[:, some] for x in played)
        states = watch_and_predict(agent, pixels, actions, REWARD_STEPS)[alive]
        for event, happens in action_events(pixels[alive]).items():
            state, action = (torch.from_numpy(x).to(agent.device) for x in happens.nonzero())
            if len(state):
                predictions.setdefault(event, []).append(agent.model.outcome(states[state], action)[0])
    found = {event: torch.cat(rewards) for event, rewards in predictions.items()}
    return {event: {"predicted": x.mean().item(), "count": len(x)} for event, x in found.items()}


def score_pretraining(args: Args, agent: Agent) -> Record:
    """The task actor's return before fine-tuning, and how the explorer compares with uniform actions."""
    episodes = count_episodes(args, args.env_id)
    score = play(agent, env_id=args.env_id, episodes=episodes, seed=args.seed, max_steps=args.eval_max_steps)
    scores = {"eval": {args.env_id: score}}
    if args.capture_video:
        with aside(args.seed):
            film_explorer(agent, args.env_id, Path(args.run_dir, "videos", "explorer.gif"))
    if hunter_env.is_hunter(args.env_id):
        explorer = Player(agent, agent.explorer)
        scores["interactions"] = count_interactions(explorer, args.env_id, episodes, args.seed, explorer.drop)
    if agent.explorer:
        frames, actions, running = record_random_play(args.env_id, episodes, args.batch_length, agent.args.seed)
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


def film_explorer(agent: Agent, env_id: str, gif: Path) -> None:
    """The start of some unseen episodes: each frame beside the masks that the model predicts from its state."""
    reel = []
    with contextlib.closing(hunter_env.make_env(env_id)) as env:
        for episode in range(FILMED):
            player = Player(agent, agent.explorer)
            frame, _info = env.reset(seed=hunter_env.evaluation_seed(agent.args.seed, episode))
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


def draw_model(agent: Agent, env_id: str) -> np.ndarray:
    """Rows: ten real frames; the model's, five reconstructed and five imagined; and each slot's masked colours."""
    frames, actions, running = record_random_play(env_id, 4, 10, agent.args.seed)
    longest = [running.sum(0).argmax()]
    states = watch_and_predict(agent, frames[:, longest], actions[:, longest], 5)[:, 0]
    masks, colours = agent.model.decoder.paint(states)
    slots = (255 * masks * colours).cpu().numpy()  # (10, K, 64, 64, 3)
    tiles = np.concatenate([frames[:, longest], slots.sum(1, keepdims=True), slots], 1).clip(0, 255).astype(np.uint8)
    columns = np.pad(tiles, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=255).reshape(10, -1, FRAME + 2, 3)
    return np.hstack([*columns[:5], np.full_like(columns[0][:, :8], 255), *columns[5:]])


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
    _, pretraining, total = phase_ends(saved)
    values = PRESETS[saved.preset]
    base = Args(preset=saved.preset, preset_values=values, trust_detector=saved.trust_detector, **values)
    base = replace(base, **changes(saved, base))
    return replace(base, total_timesteps=total - pretraining or total, pretrain_share=0.0, warmup_share=0.0)


def parse_args(argv: list[str] | None = None) -> Args:
    """Flags override the preset or, with --pretrained, the settings in that file."""
    words = sys.argv[1:] if argv is None else argv
    given = peek(words)
    base = Args(preset=given.preset, preset_values=PRESETS[given.preset], **PRESETS[given.preset])
    if given.preset == "quick" and given.warmup_share >= base.pretrain_share:
        base.pretrain_share = 0.7  # leave the explorer time to learn
    if given.pretrained and not (given.run_dir and earlier_run(given)):
        base = fine_tuning_defaults(given.pretrained)
    args = read_flags(words, base)
    args.run_dir = args.run_dir or default_folder(args, base, args.env_id, SCRIPT, args.preset, args.seed)
    args = over_begun_run(words, args)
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
