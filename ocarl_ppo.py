"""OCARL: "Object-Category Aware Reinforcement Learning" (Yi et al., NeurIPS 2022), trained with PPO.

    python ocarl_ppo.py --pretrained --capture-video              # watch a trained agent
    python ocarl_ppo.py --env-id Hunter-Z1C1-v0 --preset quick    # minutes on a laptop
    python ocarl_ppo.py --env-id Hunter-Z1C1-v0                   # the paper's settings
    python ocarl_ppo.py --eval-only --run-dir DIR --eval-env-ids Hunter-Z8C8-v0

From the paper (arxiv.org/abs/2210.07802) to the code:
    Eq. 1, 2    objects and their categories    Detector, label_cells (trained by space_pretrain.py, frozen here)
    Eq. 3       OCAP                            make_encoder, Agent.category_loss
    Eq. 4-6     OCMR                            SelfAttention, OCMR
PPO follows. Nothing below the divider is needed to understand the method.
"""

import contextlib
import ctypes
import hashlib
import importlib.metadata
import inspect
import io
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
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields, make_dataclass, replace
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

    detector: File | None = None  # a detector.pt from space_pretrain.py; by default, the one shipped for the game
    cat_coef: Weight = 0.01  # lambda_cat of Eq. 3
    ocap: bool = True  # --no-ocap leaves L_cat out (Fig. 7)
    ocmr: bool = True  # --no-ocmr sends every cell through one network (Fig. 7)
    drop_prob: Share = 0.0  # chance that a detected object is dropped, in training and evaluation (Fig. 6)
    category_input: bool = False  # join each cell's one-hot category to its features, as the released code does
    residual: bool = True  # --no-residual leaves Z-hat out of Eq. 6, as the released code does
    expert_scale: Positive = 1.0  # scales the first weights of each f_c's layers; the released code's are near 0.15
    experts_alike: bool = False  # every f_c starts with the same weights
    num_heads: Literal[1, 2, 4, 8] = 4  # attention heads (Eq. 4 shows one; the paper's results came from four)
    encoder: Literal["impala", "patch", "tiles"] = "impala"  # the paper's, a far smaller one, or that on Crafter's grid
    bfloat16: bool = False  # run the encoder in bfloat16, for processors that have it (docs/performance.md)
    layer_norm: bool = False  # LayerNorm on each cell's or object's vector, and on their summary
    head_width: Annotated[int, within(int, 0, 4096)] = 0  # of a hidden layer before actor and critic; 0 for none

    env_id: str = "Hunter-Z1C1-v0"  # Hunter-ZmCn[-ZmCn...]-v0, Crafter-v0, or module:Id for any Gymnasium game
    preset: Literal["paper", "quick", "impala", "crafter"] = "paper"  # the paper's settings, or a laptop recipe
    seed: Annotated[int, within(int, 0)] = 1  # seeds the weights, the games and the actions
    exp_name: str = ""  # a name of your own, for the run's folder and its row in the report
    init_from: File | None = None  # start from the weights in this run's folder or checkpoint, to fine-tune them
    total_timesteps: Count = 5_000_000  # steps of training, rounded down to whole rollouts
    optimizer: Literal["adam", "soap"] = "adam"  # SOAP learns from fewer steps, each of which takes longer
    learning_rate: Positive = 5e-4  # the optimiser's step size
    anneal_lr: bool = False  # let the learning rate fall to 0 over the second half
    num_envs: Count = 8  # games played side by side
    num_steps: Count = 128  # steps of each game in a rollout
    gamma: Share = 0.99  # discount factor
    gae_lambda: Share = 0.95  # lambda of generalised advantage estimation
    num_minibatches: Count = 4  # minibatches in a rollout
    update_epochs: Count = 3  # passes over a rollout (the released code makes 4)
    norm_adv: bool = True  # normalise the advantages of each minibatch
    norm_value: bool = False  # the critic learns its targets normalised by their moving mean and spread
    clip_coef: Weight = 0.2  # PPO's clip range
    ent_coef: Weight = 0.01  # weight of the entropy bonus
    vf_coef: Weight = 0.5  # weight of the value's mean squared error
    max_grad_norm: Positive = 0.5  # gradients are clipped to this norm


@dataclass
class Args(Settings):
    """Train OCARL. Without --preset, the settings are the paper's (Table 3). The same command resumes a run."""

    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto takes a GPU with CUDA that works, or else the CPU
    run_dir: File = ""  # the run's folder; by default under runs/, named after the settings
    trust_code: bool = False  # go on with a run although this script or its game has changed since it began
    track: bool = False  # log to Weights & Biases too (pip install wandb)
    wandb_project_name: str = "ocarl"  # its project there
    wandb_entity: str | None = None  # and its team
    trust_detector: bool = False  # use it although it was made for another game, such as one with the same sprites
    save_every: Count = 20_000  # steps between checkpoints, beside the one every 20 seconds
    eval_every: Count = 100_000  # steps between evaluations during training, which play a fifth of --eval-episodes
    eval_env_ids: tuple[str, ...] = ()  # tasks to evaluate on; by default the training task, and Z4C4 for Hunter
    eval_episodes: Annotated[int | None, within(int, 1, 100_000)] = None  # a task, at the end; 500 for Hunter, else 50
    eval_max_steps: Count = hunter_env.MAX_EVAL_STEPS  # a longer episode in evaluation stops the run
    eval_only: bool = False  # evaluate the checkpoint in --run-dir, with its own settings, into its eval/ folder
    pretrained: bool = False  # evaluate the trained agent that ships with ocarl_ppo.py, in place of a checkpoint
    greedy: bool = False  # evaluate with the likeliest action, not a sampled one
    capture_video: bool = False  # save GIFs of the final evaluation under videos/
    disable_module: str | None = None  # with --eval-only: this category uses the background's network (Table 2)
    preset_values: tyro.conf.Suppress[Record | None] = None  # not a flag: the preset as it was when the run began


PRESETS: dict[str, Record] = {
    "paper": {},
    "quick": {
        "encoder": "patch",
        "total_timesteps": 512_000,
        "optimizer": "soap",
        "learning_rate": 2e-3,
        "anneal_lr": True,
        "num_envs": 64,
        "num_steps": 16,
        "gamma": 0.95,
        "gae_lambda": 0.8,
        "num_minibatches": 16,
        "update_epochs": 1,
        "ent_coef": 0.11,
        "vf_coef": 0.1,
        "eval_every": 51_200,
    },
    "impala": {
        "bfloat16": True,
        "total_timesteps": 307_200,
        "optimizer": "soap",
        "learning_rate": 1e-3,
        "anneal_lr": True,
        "num_envs": 32,
        "num_steps": 32,
        "gae_lambda": 0.9,
        "num_minibatches": 16,
        "update_epochs": 1,
        "ent_coef": 0.05,
        "vf_coef": 0.1,
        "eval_every": 51_200,
    },
    "crafter": {
        "encoder": "tiles",
        "layer_norm": True,
        "head_width": 256,
        "env_id": "Crafter-v0",
        "total_timesteps": 1_000_000,
        "learning_rate": 7e-4,
        "anneal_lr": True,
        "num_envs": 32,
        "num_steps": 32,
        "gamma": 0.95,
        "gae_lambda": 0.65,
        "num_minibatches": 16,
        "update_epochs": 1,
        "norm_value": True,
    },
}

FRAME = 64  # a frame's side, in pixels
GRID = 8  # H and W: the cells across a frame
CELL = FRAME // GRID  # a cell's side, in pixels
CELL_OF = {"impala": CELL, "patch": CELL, "tiles": 7}  # each encoder's own; Crafter's tiles make 9x9 cells
FEATURES = 32  # F: the length of a cell's vector
HIDDEN = 64  # the hidden width of a network that reasons about one cell


def takes_shortcuts(x: Tensor) -> bool:
    """A CPU skips work where it can. A GPU does it all, being fastest with fixed shapes and no value read back."""
    return x.is_cpu


# ------------------------------------------------------------------------------------ Objects and categories (Eq. 1, 2)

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


# -------------------------------------------------------------------------------------------------- The encoder (Eq. 3)


def linear(inputs: int, outputs: int, gain: float = 2**0.5) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def two_layers(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(linear(inputs, hidden), nn.ReLU(inplace=True), linear(hidden, outputs))


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1, padding: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding)
    nn.init.xavier_uniform_(layer.weight)
    layer.bias = nn.Parameter(torch.zeros(outputs))
    return layer


class Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(nn.ReLU(), conv(channels, channels), nn.ReLU(inplace=True), conv(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Centre(nn.Module):
    """Pixels in [0, 1] -> about zero mean and unit spread, from which a shallow encoder learns sooner. In place."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.add(-2.4, images, alpha=4, out=images)  # 4 (x - 0.6), in one pass


def make_encoder(kind: str) -> nn.Sequential:
    """Images (B, 3, 64, 64) -> Z (B, F, H, W)."""
    if kind != "impala":  # for a laptop: one layer for the pixels of each cell, then one residual block
        patches = conv(3, FEATURES, CELL_OF[kind], stride=CELL_OF[kind], padding=0)
        return nn.Sequential(Centre(), patches, Residual(FEATURES), nn.ReLU(inplace=True))
    layers: list[nn.Module] = []
    for inputs, width in ((3, 16), (16, 32), (32, FEATURES)):  # IMPALA (Espeholt et al. 2018)
        layers += [conv(inputs, width), nn.MaxPool2d(3, stride=2, padding=1), Residual(width), Residual(width)]
    return nn.Sequential(*layers, nn.ReLU())


def encode(encoder: nn.Module, frames: Tensor, bfloat16: bool) -> Tensor:
    """Frames -> Z, with a row for each cell: (B, HW, F)."""
    narrow = bfloat16 and is_faster_in_bfloat16(frames.device)
    with torch.autocast(frames.device.type, torch.bfloat16) if narrow else contextlib.nullcontext():
        z = encoder(to_images(frames))
    return z.float().flatten(2).mT


# ---------------------------------------------------------------------------------------------------- OCMR (Eq. 4 to 6)


def attention_weights(q: Tensor, k: Tensor) -> Tensor:
    """(B, d, HW) twice -> (B, HW, HW). Column i says how much cell i attends to each other."""
    return (k.mT @ (q / q.shape[1] ** 0.5)).softmax(1)


class SelfAttention(nn.Module):
    """Eq. 4 as the released code has it: several heads, scaled scores and an output layer."""

    xy: Tensor

    def __init__(self, features: int, num_heads: int, grid: int = GRID) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.embed = linear(features + 2, FEATURES)
        self.q = linear(FEATURES, FEATURES, gain=1)
        self.k = linear(FEATURES, FEATURES, gain=1)
        self.v = linear(FEATURES, FEATURES, gain=1)
        self.out = linear(FEATURES, FEATURES)
        places = torch.linspace(-1, 1, grid)
        self.register_buffer("xy", torch.cartesian_prod(places, places), persistent=False)

    def forward(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Cells (B, HW, F) -> Z-hat, the cells with their places, and Q-hat, what each learns from the others."""
        z_hat, heads = self.project(cells)
        mixed = [v @ attention_weights(q, k) for q, k, v in heads]
        return z_hat, self.out(torch.cat(mixed, 1).mT)

    def project(self, cells: Tensor) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
        """Z-hat, and each head's q, k and v. These are (B, d, HW), a column for each cell, which is faster."""
        z_hat = self.embed(torch.cat([cells, self.xy.expand(len(cells), -1, -1)], 2))
        q, k, v = (layer(z_hat).mT.chunk(self.num_heads, 1) for layer in (self.q, self.k, self.v))
        return z_hat, list(zip(q, k, v, strict=True))


class OCMR(nn.Module):
    """Object-centric modular reasoning: one network f_c for the background and one for each category."""

    def __init__(
        self, num_categories: int, features: int = FEATURES, num_heads: int = 4, residual: bool = True, grid: int = GRID
    ) -> None:
        super().__init__()
        self.residual = residual
        self.attention = SelfAttention(features, num_heads, grid)
        self.experts = nn.ModuleList(two_layers(2 * FEATURES, HIDDEN, FEATURES) for _ in range(1 + num_categories))

    def forward(self, cells: Tensor, category: Tensor) -> Tensor:
        """Cells (B, HW, F) and their categories (B, HW) -> a summary (B, F)."""
        z_hat, q_hat = self.attention(cells)  # Eq. 4
        z_tilde = torch.cat([q_hat, z_hat], 2)
        reason = self.route if takes_shortcuts(cells) else self.sum_over_categories
        z_out = reason(z_tilde.flatten(0, 1), category.flatten()).view_as(z_hat)  # Eq. 5
        if self.residual:
            z_out = z_out + z_hat
        return z_out.max(1).values  # Eq. 6

    def sum_over_categories(self, z_tilde: Tensor, category: Tensor) -> Tensor:
        """Eq. 5 as written: every network sees every cell (n, 2F), and an indicator keeps its own category's."""
        terms = [(category == c)[:, None] * f_c(z_tilde) for c, f_c in enumerate(self.experts)]
        return torch.stack(terms).sum(0)

    def route(self, z_tilde: Tensor, category: Tensor) -> Tensor:
        """The same sum without its zero terms: sort the cells, give each network its slice, and put them back."""
        order = category.argsort(stable=True)
        counts = category.bincount(minlength=len(self.experts)).tolist()
        slices = z_tilde.index_select(0, order).split(counts)
        z_out = torch.cat([f_c(cells) for f_c, cells in zip(self.experts, slices, strict=True)])
        return torch.empty_like(z_out).index_copy_(0, order, z_out)


# ------------------------------------------------------------------------------------------------------------ The agent


class Neck(nn.Sequential):
    """What the Crafter recipe puts between the summary and the actor and critic. In the paper there is nothing."""

    def __init__(self, args: Args, inputs: int) -> None:
        super().__init__()
        self.width = args.head_width or inputs
        if args.layer_norm:
            self.append(nn.LayerNorm(inputs))
        if args.head_width:
            self.extend([linear(inputs, args.head_width), nn.ReLU()])


class Agent(nn.Module):
    """`perceive` does the frozen work, once per frame. `forward` takes what it returns."""

    expert_of: Tensor

    def __init__(self, args: Args, num_actions: int, detector_file: Record) -> None:
        """`detector_file` is the contents of a detector.pt."""
        super().__init__()
        self.args = args
        self.detector_file, self.detector_id = detector_file, detector_file["id"]
        self.names = ["background", *detector_file["names"]]
        num_categories = len(self.names) - 1  # C
        self.detector = Detector(num_categories, detector_file["relative"]).requires_grad_(False)
        self.detector.load_state_dict(detector_file["weights"])

        self.encoder = make_encoder(args.encoder)
        self.norm = nn.LayerNorm(FEATURES) if args.layer_norm else nn.Identity()
        self.f_cat = two_layers(FEATURES, FEATURES, 1 + num_categories)
        features = FEATURES + 1 + num_categories if args.category_input else FEATURES
        grid = FRAME // CELL_OF[args.encoder]
        self.ocmr = OCMR(num_categories if args.ocmr else 0, features, args.num_heads, args.residual, grid)
        for parameter in self.ocmr.experts.parameters():
            parameter.data *= args.expert_scale
        if args.experts_alike:
            for f_c in self.ocmr.experts:
                f_c.load_state_dict(self.ocmr.experts[0].state_dict())
        self.neck = Neck(args, FEATURES)
        self.actor = linear(self.neck.width, num_actions, gain=0.01)
        self.critic = linear(self.neck.width, 1, gain=0.1 if args.head_width else 1)
        self.value_scale = ValueScale(args.norm_value)
        self.register_buffer("expert_of", self.assign_experts(), persistent=False)

    @torch.no_grad()
    def perceive(self, frames: Tensor) -> tuple[Tensor, ...]:
        category = label_cells(self.detector, to_images(frames), CELL_OF[self.args.encoder])  # (B, HW)
        if self.args.drop_prob:
            kept = torch.rand(category.shape) >= self.args.drop_prob
            category *= kept.to(category.device)
        return frames, category

    def forward(self, frames: Tensor, category: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the logits (B, actions), the value (B,) and the weighted auxiliary loss."""
        cells = self.norm(encode(self.encoder, frames, self.args.bfloat16))
        auxiliary = cells.new_zeros(())
        if self.args.ocap and not torch.is_inference_mode_enabled():  # acting needs no loss
            auxiliary = self.args.cat_coef * self.category_loss(cells, category)
        summary = self.ocmr(self.with_category(cells, category), self.expert_of[category])
        summary = self.neck(summary)
        return self.actor(summary), self.critic(summary)[:, 0], auxiliary

    def category_loss(self, cells: Tensor, category: Tensor) -> Tensor:
        """OCAP: L_cat of Eq. 3, summed over the cells of a frame and averaged over frames."""
        logits = self.f_cat(cells)  # (B, HW, C + 1)
        return F.cross_entropy(logits.mT, category, reduction="sum") / len(cells)

    def with_category(self, cells: Tensor, category: Tensor) -> Tensor:
        if self.args.category_input:
            return torch.cat([cells, F.one_hot(category, len(self.names))], 2)
        return cells

    def assign_experts(self) -> Tensor:
        """The network that serves each category: its own, unless an ablation hands it to the background's."""
        disabled = disabled_categories(self.args, self.names)
        return torch.tensor([c if self.args.ocmr and c not in disabled else 0 for c in range(len(self.names))])

    # The rest serves users of a trained agent, and lets a checkpoint carry its detector.

    def act(self, frames: np.ndarray, greedy: bool = False) -> Any:
        return choose_actions(self, frames, greedy)

    def view(self, frames: np.ndarray) -> Record:
        return inner_view(self, frames)

    def get_extra_state(self) -> Record:
        return self.detector_file

    def set_extra_state(self, state: Record) -> None:
        self.detector_file = state


# ------------------------------------------------------------------------------------------------------------------ PPO


class Rollout:
    """T steps of N games, each indexed [step, game]."""

    def __init__(self, num_steps: int, inputs: tuple[Tensor, ...]) -> None:
        num_envs = len(inputs[0])
        self.next_inputs = inputs  # what `perceive` made of the frames at which the games now stand
        self.inputs = [x.new_empty(num_steps, *x.shape) for x in inputs]  # these alone are kept on the agent's device
        self.actions = torch.zeros(num_steps, num_envs, dtype=torch.long)
        self.log_probs = torch.zeros(num_steps, num_envs)
        self.rewards = torch.zeros(num_steps, num_envs)
        self.done = torch.zeros(num_steps, num_envs, dtype=torch.bool)
        self.timed_out = torch.zeros(num_steps, num_envs, dtype=torch.bool)
        self.values = torch.zeros(num_steps + 1, num_envs)  # ends with V(s_T)


class Batch(NamedTuple):
    """What the update needs of a rollout, with a row for each step of each game."""

    inputs: list[Tensor]
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    target: Tensor

    def rows(self, indices: Tensor) -> "Batch":
        inputs = [x.index_select(0, indices) for x in self.inputs]
        return Batch(
            inputs, self.action[indices], self.log_prob[indices], self.advantage[indices], self.target[indices]
        )


def estimate_advantages(rewards: Tensor, values: Tensor, done: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """GAE (Schulman et al. 2016). `rewards` and `done` are (T, N); `values` is (T + 1, N) and ends with V(s_T)."""
    not_done = ~done
    delta = rewards + gamma * not_done * values[1:] - values[:-1]
    advantages = delta.clone()
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] = delta[t] + gamma * gae_lambda * not_done[t] * advantages[t + 1]
    return advantages


class ValueScale(nn.Module):
    """With --norm-value, the critic counts in spreads of its targets, from their mean. Otherwise this does nothing."""

    DECAY, LEAST_SPREAD = 0.99, 0.1
    moments: Tensor

    def __init__(self, in_use: bool) -> None:
        super().__init__()
        self.in_use = in_use
        start = 1e-8 * torch.tensor([1.0, 0, 1])  # a mean of 0 and a spread of 1, which the first targets outweigh
        self.register_buffer("moments", start, persistent=in_use)  # moving means of 1, x and x squared

    def forward(self, output: Tensor) -> Tensor:
        """The critic's output -> V."""
        if not self.in_use:
            return output
        mean, spread = self.mean_and_spread()
        return mean + spread * output

    def follow(self, targets: Tensor) -> Tensor:
        """Move towards a rollout's targets, and return them as the critic counts."""
        if not self.in_use:
            return targets
        self.moments.lerp_(torch.stack([(targets**power).mean() for power in range(3)]), 1 - self.DECAY)
        mean, spread = self.mean_and_spread()
        return (targets - mean) / spread

    def mean_and_spread(self) -> tuple[Tensor, Tensor]:
        mean, mean_square = self.moments[1:] / self.moments[0]
        return mean, (mean_square - mean**2).clamp(min=self.LEAST_SPREAD**2).sqrt()


def ppo_loss(
    args: Args, logits: Tensor, value: Tensor, action: Tensor, old_log_prob: Tensor, advantage: Tensor, target: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """L_RL (Schulman et al. 2017) and its terms, under CleanRL's names."""
    log_probs = logits.log_softmax(1)
    log_ratio = log_probs.gather(1, action[:, None])[:, 0] - old_log_prob
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    terms = {
        "policy_loss": -torch.min(ratio * advantage, clipped * advantage).mean(),
        "value_loss": F.mse_loss(value, target),  # as in the released code; CleanRL halves it
        "entropy": -(log_probs.exp() * log_probs).sum(1).mean(),
        "old_approx_kl": -log_ratio.mean(),
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clipfrac": (ratio != clipped).float().mean(),
    }
    return terms["policy_loss"] + args.vf_coef * terms["value_loss"] - args.ent_coef * terms["entropy"], terms


def sample_actions(logits: Tensor) -> Tensor:
    """By the Gumbel-max trick, on the CPU: one generator then holds all of a run's randomness, on any device."""
    return (logits.cpu() - torch.empty(logits.shape).exponential_().log()).argmax(1)


def perceive(agent: Agent, frames: np.ndarray) -> tuple[Tensor, ...]:
    return agent.perceive(torch.from_numpy(frames).to(agent.actor.weight.device))


@torch.inference_mode()
def predict(agent: Agent, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """The logits and the value, brought to the CPU in acting's one read."""
    logits, value, _ = agent(*inputs)
    both = torch.cat([logits, agent.value_scale(value)[:, None]], 1).cpu()
    return both[:, :-1], both[:, -1]


def collect_rollout(args: Args, agent: Agent, games: hunter_env.Episodes, rollout: Rollout) -> None:
    """Fill the rollout by playing the current policy."""
    last_frames = []  # of the episodes that run out of time
    for t in range(args.num_steps):
        for kept, now in zip(rollout.inputs, rollout.next_inputs, strict=True):
            kept[t] = now
        logits, value = predict(agent, rollout.next_inputs)
        action = sample_actions(logits)
        frames, reward, terminated, truncated, info = games.step(action.numpy())

        rollout.actions[t] = action
        rollout.log_probs[t] = logits.log_softmax(1).gather(1, action[:, None])[:, 0]
        rollout.values[t] = value
        rollout.rewards[t] = torch.from_numpy(reward)
        rollout.done[t] = torch.from_numpy(terminated | truncated)
        rollout.timed_out[t] = torch.from_numpy(truncated)
        last_frames += [info["final_obs"][game] for game in np.flatnonzero(truncated)]
        rollout.next_inputs = perceive(agent, frames)

    _, rollout.values[-1] = predict(agent, rollout.next_inputs)
    if last_frames:  # running out of time is not death: the last state still had its value
        _, last_values = predict(agent, perceive(agent, np.stack(last_frames)))
        rollout.rewards[rollout.timed_out] += args.gamma * last_values


def make_optimizer(args: Args, agent: Agent) -> torch.optim.Optimizer:
    """Adam, or SOAP (Vyas et al. 2024): Adam in the eigenbases of each weight's gradient covariances."""
    weights = [p for p in agent.parameters() if p.requires_grad]
    if args.optimizer == "adam":
        return torch.optim.Adam(weights, args.learning_rate, fused=True)
    from pytorch_optimizer import SOAP  # it takes seconds to import

    return SOAP(
        weights, args.learning_rate, (0.9, 0.99), weight_decay=0, precondition_frequency=20, max_precondition_dim=512
    )


def gradient_step(args: Args, agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch) -> dict[str, Tensor]:
    """One step on a minibatch. Returns the terms of its loss."""
    advantage = batch.advantage
    if args.norm_adv:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    logits, value, auxiliary = agent(*batch.inputs)
    loss, terms = ppo_loss(args, logits, value, batch.action, batch.log_prob, advantage, batch.target)
    optimizer.zero_grad()
    (loss + auxiliary).backward()  # Eq. 3
    weights = optimizer.param_groups[0]["params"]
    grad_norm = nn.utils.clip_grad_norm_(weights, args.max_grad_norm, foreach=loss.is_cpu or loss.is_cuda)
    optimizer.step()
    return terms | {"auxiliary_loss": auxiliary, "grad_norm": grad_norm}


def update(args: Args, agent: Agent, optimizer: torch.optim.Optimizer, rollout: Rollout) -> dict[str, float]:
    """Learn from a rollout. Returns the mean of each term of the loss, under its TensorBoard tag."""
    advantages = estimate_advantages(rollout.rewards, rollout.values, rollout.done, args.gamma, args.gae_lambda)
    targets = advantages + rollout.values[:-1]
    device = agent.actor.weight.device
    batch = Batch(
        inputs=[x.flatten(0, 1) for x in rollout.inputs],
        action=rollout.actions.flatten().to(device),
        log_prob=rollout.log_probs.flatten().to(device),
        advantage=advantages.flatten().to(device),
        target=agent.value_scale.follow(targets.flatten().to(device)),
    )
    history = []
    for _ in range(args.update_epochs):
        for indices in torch.randperm(len(batch.action)).to(device).chunk(args.num_minibatches):
            terms = gradient_step(args, agent, optimizer, batch.rows(indices))
            history.append(torch.stack(list(terms.values())).detach())

    means = dict(zip(terms, torch.stack(history).mean(0).tolist(), strict=True))  # the update's one read
    means["explained_variance"] = float(1 - advantages.var() / (targets.var() + 1e-8))
    return {f"losses/{name}": mean for name, mean in means.items()}


def train(args: Args) -> Record:
    """Train, resume or (with --eval-only) just evaluate the run that `parse_args` described. Returns its result."""
    agent, identity = prepare(args)
    if result := result_without_training(args, agent, identity):
        return result
    introduce(args)

    optimizer = make_optimizer(args, agent)
    batch_size = args.num_envs * args.num_steps
    total = args.total_timesteps // batch_size * batch_size
    games = hunter_env.make_episodes(args.env_id, args.num_envs, total, args.seed, args.run_dir)
    parts = {"agent": agent, "optimizer": optimizer, "games": games}
    with contextlib.closing(games), open_run(args, identity, total, parts) as run:
        rollout = Rollout(args.num_steps, first_inputs(run, agent, games))
        while run.step < total:
            learning_rate = args.learning_rate
            if args.anneal_lr:
                learning_rate *= min(1, 2 - 2 * run.step / total)
            optimizer.param_groups[0]["lr"] = learning_rate

            collect_rollout(args, agent, games, rollout)
            losses = update(args, agent, optimizer, rollout)
            record(run, agent, games, rollout, losses | {"charts/learning_rate": learning_rate})
        return conclude(run, agent, games)


# ======================================================================================================================
# Nothing below is needed to understand the method: it evaluates, keeps files and reads flags.
# ======================================================================================================================

SCRIPT = Path(__file__).stem
FORMAT = 1  # numbers the layout of every file written here
CODE = hunter_env.code_id(__file__)
SAVE_SECONDS = 20  # stopping is killing, so checkpoints are frequent
WEIGHTS = hunter_env.WEIGHTS

# ---------------------------------------------------------------------------------------------------- This script's own

# What --init-from cannot change.
NETWORK = "encoder num_heads ocmr residual category_input layer_norm head_width norm_value".split()


def make_agent(args: Args, num_actions: int, weights: Record) -> Agent:
    path = args.detector or (None if args.init_from else shipped_detector(args))
    return Agent(args, num_actions, find_detector(args, path, weights.get("_extra_state")))


def may_differ(args: Args, name: str, old: Any) -> bool:
    """Whether a setting may differ from a begun run's. A file may move, since it is known by its contents."""
    if name == "drop_prob":
        return args.eval_only
    return name in ("detector", "init_from") and bool(old and getattr(args, name))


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


@torch.no_grad()
def inner_view(agent: Agent, frames: np.ndarray) -> Record:
    """What --capture-video shows beside the frames: the arguments of `hunter_env.draw_view`."""
    pixels, category = perceive(agent, frames)
    cells = agent.norm(encode(agent.encoder, pixels, agent.args.bfloat16))
    _, heads = agent.ocmr.attention.project(agent.with_category(cells, category))
    attention = torch.stack([attention_weights(q, k).mT for q, k, _ in heads], 1)
    return {"attention": attention.cpu().numpy(), "category": category.cpu().numpy(), "names": agent.names}


def disabled_categories(args: Args, names: list[str]) -> list[int]:
    """The categories that --disable-module names, by name or by number."""
    wanted, numbered = args.disable_module, list(enumerate(names))[1:]
    if wanted is None:
        return []
    if not (args.eval_only and args.ocmr):
        raise SystemExit("--disable-module needs --eval-only and a run that was trained with OCMR")
    disabled = [c for c, name in numbered if wanted in (str(c), name)]
    if not disabled:
        known = ", ".join(f"{c} ({name})" for c, name in numbered)
        raise SystemExit(f"--disable-module {wanted} is none of the detector's categories: {known}")
    return disabled


def is_faster_in_bfloat16(device: torch.device) -> bool:
    on_cpu = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    if on_cpu or (device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)):
        return True
    hunter_env.warn("This device is not known to be faster in bfloat16, so the encoder runs in float32.")
    return False


# -------------------------------------------------------------------------------------------------- Around the training


def prepare(args: Args) -> tuple[Agent, Record]:
    """The agent on its device, and the run's identity: what makes it this run, beside its settings."""
    if not args.eval_env_ids:
        raise ValueError("make the Args with parse_args, which applies the preset and checks them")
    num_actions = hunter_env.count_actions(args.env_id, *args.eval_env_ids)
    source = load_checkpoint(args.init_from or "") if is_to_be_read(args, "init_from", args.init_from) else {}
    trained = last_checkpoint(args) or source
    torch.manual_seed(args.seed)
    agent = make_agent(args, num_actions, trained.get("agent", {}))
    identity = {"code": CODE, "game_code": hunter_env.game_code(args.env_id), "detector_id": agent.detector_id}
    identity = admit(args, identity | (ancestry(source) if source else {}))
    if source:
        take_weights(args, agent, source)
    return agent.to(pick_device(args.device), memory_format=torch.channels_last), identity  # type: ignore[call-overload]


def take_weights(args: Args, agent: Agent, source: Record) -> None:
    for name, old in changes(stored_args(source), args).items():
        if name in NETWORK:
            raise SystemExit(f"--init-from {args.init_from} was trained with {flag(name)} {old}: keep that")
    try:
        agent.load_state_dict(source["agent"])
    except RuntimeError as error:
        raise SystemExit(f"--init-from {args.init_from} has another network: {' '.join(str(error).split())}") from None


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


def introduce(args: Args) -> None:
    if hunter_env.is_hunter(args.env_id):
        returns = hunter_env.reference_returns(args.env_id, args.eval_episodes or 500, args.seed)
        print(f"On {args.env_id}, random play returns {returns['random']:.2f} and scripted {returns['scripted']:.2f}.")
        if args.preset == "paper":
            print("With the paper's settings, expect the first 250,000 steps to look like random play.")


def first_inputs(run: "Run", agent: Agent, games: hunter_env.Episodes) -> tuple[Tensor, ...]:
    """What the agent saw when the run stopped, or else the start of new episodes."""
    if games.under_way:
        return tuple(x.to(agent.actor.weight.device) for x in run.kept["inputs"])
    return perceive(agent, games.reset())


def record(run: "Run", agent: Agent, games: hunter_env.Episodes, rollout: Rollout, scalars: dict[str, float]) -> None:
    """After each update: evaluate if it is time to, then log and save."""
    args, curves = run.args, run.kept.setdefault("eval_curves", {})
    if games.steps == run.total or games.steps // args.eval_every > run.step // args.eval_every:
        for env_id, score in evaluate(args, agent)["eval"].items():
            scalars[f"eval/{env_id}"] = score["return_mean"]
            curves.setdefault(env_id, []).append([games.steps, score["return_mean"]])
    run.kept["inputs"] = rollout.next_inputs
    run.advance(games.steps, scalars | games.scalars())


def conclude(run: "Run", agent: Agent, games: hunter_env.Episodes) -> Record:
    findings = run.identity | {"weights_id": weights_id(agent.state_dict()), "eval_curves": run.kept["eval_curves"]}
    findings |= evaluate(run.args, agent, run.folder) | games.summary()
    result = write_result(run.folder, run.args, run.total, run.seconds, findings)
    print("Film it:", shlex.join(["python", __file__, "--eval-only", "--capture-video", f"--run-dir={run.folder}"]))
    print("Curves: ", shlex.join(["tensorboard", f"--logdir={run.folder}"]))
    print("Compare:", shlex.join(["python", str(WEIGHTS.with_name("ocarl_report.py")), str(run.folder.parent)]))
    return result


# ----------------------------------------------------------------------------------------------------------- Evaluation


def load_agent(path: str | Path, device: str = "cpu") -> Agent:
    """The trained agent in a run's folder, or in a checkpoint file."""
    checkpoint = load_checkpoint(path)
    weights = checkpoint["agent"]
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers are not ours to use
        agent = Agent(stored_args(checkpoint), len(weights["actor.bias"]), weights["_extra_state"])
    agent.load_state_dict(weights)
    return agent.to(pick_device(device), memory_format=torch.channels_last)  # type: ignore[call-overload]


def load_checkpoint(path: str | Path) -> Record:
    path = Path(path).expanduser()
    checkpoint = load(path / "checkpoint.pt" if path.is_dir() else path, "checkpoint")
    if not checkpoint["step"]:
        raise SystemExit(f"{path} holds no trained weights: it stopped at step 0")
    return checkpoint


def choose_actions(agent: Agent, frames: np.ndarray, greedy: bool) -> Any:
    """One frame (64, 64, 3) uint8 -> an int; a batch (N, 64, 64, 3) -> an array. `greedy` takes the likeliest."""
    logits, _ = predict(agent, perceive(agent, hunter_env.as_batch(frames)))
    actions = (logits.argmax(1) if greedy else sample_actions(logits)).numpy()
    return actions if np.ndim(frames) == 4 else int(actions[0])


def evaluate(args: Args, agent: Agent, folder: Path | None = None) -> Record:
    """Play the evaluation tasks, in full if there is a folder for them. The training's random numbers are untouched."""

    def play(**task: Any) -> Record:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(args.seed)
            return hunter_env.evaluate(lambda frames: agent.act(frames, args.greedy), view=agent.view, **task)

    return hunter_env.evaluate_run(play, args, folder)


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
    path = WEIGHTS / f"{SCRIPT}-agent.pt" if args.pretrained else Path(args.run_dir, "checkpoint.pt")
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


def find_folder(words: list[str], args: Args, base: Args) -> str:
    """The hash depends on the preset's values, so a begun run is sought under those that it stored."""
    name = args.env_id, SCRIPT, args.preset, args.seed
    for folder in sorted(Path().glob(f"{default_folder(args, args, *name)}*")):
        with contextlib.suppress(SystemExit):  # another command's run may be damaged
            values = earlier_run(Args(run_dir=str(folder))).get("args", {}).get("preset_values")
            if values and values != base.preset_values:
                then = stored_args({"args": values | {"preset": args.preset}})
                if Path(default_folder(read_flags(words, then), then, *name)) == folder:
                    return str(folder)
    return default_folder(args, base, *name)


def over_begun_run(words: list[str], today: Args) -> Args:
    """Once a run has begun, its stored flags are the defaults."""
    earlier = earlier_run(today)
    if not earlier:
        return today
    args = read_flags(words, replace(stored_args(earlier), run_dir=today.run_dir))
    if not args.eval_only and (kept := changes(args, today)):
        hunter_env.warn(f"{args.run_dir} keeps its {', '.join(f'{flag(name)} {x}' for name, x in kept.items())}.")
    return args


def show_help(defaults: Args) -> None:
    """tyro gives a box to each dataclass, so each group of flags becomes one."""
    openers = {"env_id": "run", "total_timesteps": "PPO", "device": "run", "eval_every": "evaluation"}
    comments = dict(re.findall(r"(?m)^    (\w+): .*  # (.*)", inspect.getsource(Settings) + inspect.getsource(Args)))
    title, groups = "method", defaultdict(list)
    for x in fields(Args):
        title, kind = openers.get(x.name, title), Annotated[x.type, tyro.conf.arg(help=comments.get(x.name))]
        if x.name != "preset_values":
            groups[title].append((x.name, kind, getattr(defaults, x.name)))
    boxes = make_dataclass("Help", [(title, make_dataclass(title, flags)) for title, flags in groups.items()])
    tyro.cli(boxes, args=["--help"], description=Args.__doc__, config=(tyro.conf.OmitArgPrefixes,))


def parse_args(argv: list[str] | None = None) -> Args:
    """Flags override the preset."""
    words = sys.argv[1:] if argv is None else argv
    given = peek(words)
    if given.pretrained:
        words = ["--eval-only", "--run-dir", "runs/pretrained", *words]
    base = Args(preset=given.preset, preset_values=PRESETS[given.preset], **PRESETS[given.preset])
    if {"-h", "--help"} & set(words):
        show_help(base)
    args = read_flags(words, base)
    args.run_dir = args.run_dir or find_folder(words, args, base)
    args = over_begun_run(words, args)
    args.eval_env_ids = hunter_env.evaluation_ids(args.env_id, args.eval_env_ids)

    size = args.num_envs * args.num_steps
    rollout = f"a rollout of {size:,} steps (--num-envs {args.num_envs} x --num-steps {args.num_steps})"
    if size > 131_072 or args.num_envs > 4096:
        raise SystemExit(f"{rollout} is too large: the limits are 131,072 steps and 4,096 envs")
    if args.total_timesteps < size:
        raise SystemExit(f"--total-timesteps {args.total_timesteps} is less than {rollout}")
    if size % args.num_minibatches or size == args.num_minibatches:
        raise SystemExit(f"--num-minibatches {args.num_minibatches} must divide {rollout} into parts of 2 or more")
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
