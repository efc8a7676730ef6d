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
import functools
import hashlib
import importlib.metadata
import importlib.util
import io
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
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import filelock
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


@dataclass
class Args:
    """Train OCARL. The defaults shown are the paper's (Table 3). The same command again resumes a stopped run."""

    detector: str | None = None  # a detector.pt from space_pretrain.py; by default, the one shipped for the game
    trust_detector: bool = False  # use it although it was made for another game, such as one with the same sprites
    cat_coef: Weight = 0.01  # lambda_cat of Eq. 3
    ocap: bool = True  # --no-ocap leaves L_cat out (Fig. 7)
    ocmr: bool = True  # --no-ocmr sends every cell through one network (Fig. 7)
    drop_prob: Share = 0.0  # chance that a detected object is dropped, in training and evaluation (Fig. 6)
    category_input: bool = False  # join each cell's one-hot category to its features, as the released code does
    residual: bool = True  # --no-residual leaves Z-hat out of Eq. 6, as the released code does
    expert_scale: Positive = 1.0  # scales the first weights of each f_c's layers; the released code's are near 0.15
    disable_module: str | None = None  # with --eval-only: this category uses the background's network (Table 2)
    num_heads: Literal[1, 2, 4, 8] = 4  # attention heads (Eq. 4 shows one; the paper's results came from four)
    encoder: Literal["impala", "patch", "tiles"] = "impala"  # the paper's, a far smaller one, or that on Crafter's grid
    bfloat16: bool = False  # run the encoder in bfloat16, for processors that have it (docs/performance.md)
    layer_norm: bool = False  # LayerNorm on each cell's or object's vector, and on their summary
    head_width: Annotated[Int, Range(0, 4096)] = 0  # of a hidden layer before the actor and the critic; 0 for none

    env_id: str = "Hunter-Z1C1-v0"  # Hunter-ZmCn[-ZmCn...]-v0, Crafter-v0, or module:Id for any Gymnasium game
    preset: Literal["paper", "quick", "crafter"] = "paper"  # the paper's settings or a laptop recipe; flags override it
    seed: Annotated[Int, Range(0)] = 1  # seeds the weights, the games and the actions
    init_from: str | None = None  # start from the weights in this run's folder or checkpoint, to fine-tune them
    total_timesteps: Count = 5_000_000  # steps of training, rounded down to whole rollouts
    learning_rate: Positive = 5e-4  # Adam's step size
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

    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto takes the best at hand
    env_workers: bool = False  # a process for each of Crafter's envs; it pays only with many cores to spare
    run_dir: str = ""  # the run's folder; by default under runs/, named after the settings
    exp_name: str = ""  # a name of your own, for the run's folder and its row in the report
    track: bool = False  # log to Weights & Biases too (pip install wandb)
    wandb_project_name: str = "ocarl"  # its project there
    wandb_entity: str | None = None  # and its team
    save_every: Count = 20_000  # steps between checkpoints
    eval_every: Count = 100_000  # steps between evaluations during training, which play a fifth of --eval-episodes
    eval_env_ids: tuple[str, ...] = ()  # tasks to evaluate on; by default the training task, and Z4C4 for Hunter
    eval_episodes: Annotated[Int | None, Range(1, 100_000)] = None  # a task, at the end; 500 for Hunter, else 50
    eval_only: bool = False  # evaluate the checkpoint in --run-dir, with its own settings, into its eval/ folder
    pretrained: bool = False  # evaluate the trained agent that ships with ocarl_ppo.py, in place of a checkpoint
    greedy: bool = False  # evaluate with the likeliest action, not a sampled one
    capture_video: bool = False  # save GIFs of the final evaluation under videos/

    preset_values: tyro.conf.Suppress[dict[str, Any] | None] = None  # not a flag: a run keeps the preset it began with

    # Flags that start like this leave training as it is, and so may differ when a run is resumed or evaluated.
    FREE: ClassVar[tuple[str, ...]] = (
        "device",
        "env_workers",
        "run_dir",
        "preset_",
        "track",
        "wandb_",
        "save_every",
        "eval_",
        "pretrained",
        "greedy",
        "capture_video",
        "trust_detector",
        "disable_module",
    )


PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "quick": {
        "encoder": "patch",
        "total_timesteps": 768_000,
        "learning_rate": 2e-3,
        "anneal_lr": True,
        "num_envs": 32,
        "num_steps": 32,
        "gamma": 0.99,
        "gae_lambda": 0.9,
        "num_minibatches": 16,
        "update_epochs": 1,
        "ent_coef": 0.06,
        "vf_coef": 0.1,
        "eval_every": 76_800,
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


# -------------------------------------------------------------------------------------------------- The encoder (Eq. 3)


def linear(inputs: int, outputs: int, gain: float = 2**0.5) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def two_layers(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(linear(inputs, hidden), nn.ReLU(), linear(hidden, outputs))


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
    """Pixels in [0, 1] -> about zero mean and unit spread, from which a shallow encoder learns sooner."""

    MEAN, SCALE = 0.6, 4

    def forward(self, images: Tensor) -> Tensor:
        return self.SCALE * (images - self.MEAN)


class PatchEncoder(nn.Sequential):
    """The laptop recipes' encoder: one layer for the pixels of each cell, then one residual block."""

    def __init__(self, side: int = CELL) -> None:
        super().__init__(Centre(), conv(3, FEATURES, side, stride=side, padding=0), Residual(FEATURES), nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:
        patches: Any = self[1]
        weight = Centre.SCALE * patches.weight  # as `Centre` would, without a pass over every pixel
        bias = patches.bias - Centre.MEAN * weight.sum((1, 2, 3))
        return self[2](F.conv2d(images, weight, bias, stride=patches.stride)).relu()


def make_encoder(kind: str) -> nn.Sequential:
    """Images (B, 3, 64, 64) -> Z (B, F, H, W)."""
    if kind != "impala":
        return PatchEncoder(CELL_OF[kind])
    layers: list[nn.Module] = []
    for inputs, width in ((3, 16), (16, 32), (32, FEATURES)):  # IMPALA (Espeholt et al. 2018)
        layers += [conv(inputs, width), nn.MaxPool2d(3, stride=2, padding=1), Residual(width), Residual(width)]
    return nn.Sequential(*layers, nn.ReLU())


def encode(encoder: nn.Module, frames: Tensor, bfloat16: bool) -> Tensor:
    """Frames -> Z, with a row for each cell: (B, HW, F)."""
    narrow = bfloat16 and not lacks_bfloat16(frames.device)
    with torch.autocast(frames.device.type, torch.bfloat16) if narrow else contextlib.nullcontext():
        z = encoder(to_images(frames))
    return z.float().flatten(2).mT


# ---------------------------------------------------------------------------------------------------- OCMR (Eq. 4 to 6)


def attention_weights(q: Tensor, k: Tensor) -> Tensor:
    """How much each cell attends to each other: (..., HW, d) twice -> (..., HW, HW)."""
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1)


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
        z_hat, q, k, v = self.project(cells)
        mixed = CpuAttention.apply(q, k, v) if takes_shortcuts(cells) else attention_weights(q, k) @ v
        return z_hat, self.out(mixed.transpose(1, 2).flatten(2))

    def project(self, cells: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        z_hat = self.embed(torch.cat([cells, self.xy.expand(len(cells), -1, -1)], 2))
        q = self.split_heads(self.q(z_hat))
        k = self.split_heads(self.k(z_hat))
        v = self.split_heads(self.v(z_hat))
        return z_hat, q, k, v

    def split_heads(self, x: Tensor) -> Tensor:
        """(B, HW, F) -> (B, heads, HW, F / heads)."""
        return x.unflatten(2, (self.num_heads, -1)).transpose(1, 2)

    def weights(self, cells: Tensor) -> Tensor:
        """(B, heads, HW, HW), for pictures."""
        _, q, k, _ = self.project(cells)
        return attention_weights(q, k)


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

    def __init__(self, args: Args, num_actions: int, detector_file: dict[str, Any] | None = None) -> None:
        """`detector_file` is the contents of a detector.pt: by default, the one that `args` names."""
        super().__init__()
        self.args = args
        self.detector_file = detector_file or find_detector(args)
        self.names = ["background", *self.detector_file["names"]]
        num_categories = len(self.names) - 1  # C
        self.detector = Detector(num_categories, self.detector_file["relative"]).requires_grad_(False)
        self.detector.load_state_dict(self.detector_file["weights"])

        self.encoder = make_encoder(args.encoder)
        self.norm = nn.LayerNorm(FEATURES) if args.layer_norm else nn.Identity()
        self.f_cat = two_layers(FEATURES, FEATURES, 1 + num_categories)
        features = FEATURES + 1 + num_categories if args.category_input else FEATURES
        grid = FRAME // CELL_OF[args.encoder]
        self.ocmr = OCMR(num_categories if args.ocmr else 0, features, args.num_heads, args.residual, grid)
        for parameter in self.ocmr.experts.parameters():
            parameter.data *= args.expert_scale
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

    def view(self, frames: np.ndarray) -> dict[str, Any]:
        return inner_view(self, frames)

    def get_extra_state(self) -> dict[str, Any]:
        return self.detector_file

    def set_extra_state(self, state: dict[str, Any]) -> None:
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


def gradient_step(args: Args, agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch) -> dict[str, Tensor]:
    """One step on a minibatch. Returns the terms of its loss."""
    advantage = batch.advantage
    if args.norm_adv:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    logits, value, auxiliary = agent(*batch.inputs)
    loss, terms = ppo_loss(args, logits, value, batch.action, batch.log_prob, advantage, batch.target)
    optimizer.zero_grad()
    (loss + auxiliary).backward()  # Eq. 3
    grad_norm = nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], args.max_grad_norm)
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


def train(args: Args) -> dict[str, Any]:
    """Train, resume or (with --eval-only) just evaluate the run that `parse_args` described. Returns its result."""
    agent, earlier = prepare(args)
    if result := result_without_training(args, agent, earlier):
        return result

    optimizer = torch.optim.Adam([p for p in agent.parameters() if p.requires_grad], args.learning_rate, fused=True)
    batch_size = args.num_envs * args.num_steps
    total = args.total_timesteps // batch_size * batch_size
    stats_file = Path(args.run_dir, "stats.jsonl")
    games = hunter_env.Episodes(args.env_id, args.num_envs, total, args.seed, stats_file, args.env_workers)
    with contextlib.closing(games), Run(args, total, earlier, agent=agent, optimizer=optimizer, games=games) as run:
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
CODE = hashlib.sha256(Path(__file__).read_text(encoding="utf-8").encode()).hexdigest()[:8]  # tells edits apart
WEIGHTS = Path(hunter_env.__file__).resolve().with_name("ocarl_weights")

# --------------------------------------------------------------------------------------------------- Shortcuts on a CPU


class CpuAttention(torch.autograd.Function):
    """`attention_weights(q, k) @ v`, with the cells last in memory, since heads are too narrow to fill a CPU's rows.

    Only the cells that win Eq. 6's maximum get a gradient, so `backward` leaves out the other cells' queries.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = q.mT.contiguous() / q.shape[3] ** 0.5, k.mT.contiguous(), v.mT.contiguous()  # (B, heads, d, HW)
        scores = q.mT @ k
        weights = torch.softmax(scores, 3, out=scores)
        ctx.save_for_backward(q, k, v, weights)
        return (v @ weights.mT).mT

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, weights = ctx.saved_tensors
        batch, heads, width, cells = q.shape
        d_mixed = grads[0].mT.contiguous()

        # Keep K queries of each frame: all that have a gradient, and enough others to make the numbers equal.
        has_gradient = d_mixed.abs().sum((1, 2)) != 0
        count = int(has_gradient.sum(1).max())
        kept = has_gradient.argsort(dim=1, descending=True, stable=True)[:, None, :count]  # (B, 1, K)
        rows = cells * torch.arange(batch * heads).view(batch, heads, 1) + kept
        weights = weights.view(-1, cells).index_select(0, rows.flatten()).view(batch, heads, count, cells)
        columns = kept[:, None].expand(batch, heads, width, count)
        d_mixed = d_mixed.gather(3, columns)

        d_scores = (d_mixed.mT @ v).mul_(weights)
        d_scores.addcmul_(d_scores.sum(3, keepdim=True), weights, value=-1)  # through the softmax
        d_q = torch.zeros_like(q).scatter_(3, columns, k @ d_scores.mT / width**0.5)
        d_k = q.gather(3, columns) @ d_scores
        d_v = d_mixed @ weights
        return d_q.mT, d_k.mT, d_v.mT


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


def prepare(args: Args) -> tuple[Agent, dict[str, Any] | None]:
    """A new agent on its device, and the result or checkpoint that the run's folder already holds."""
    if not args.eval_env_ids:
        raise ValueError("make the Args with parse_args, which applies the preset and checks them")
    device, earlier = pick_device(args.device), earlier_run(args)
    torch.manual_seed(args.seed)
    agent = Agent(args, hunter_env.count_actions(args.env_id, *args.eval_env_ids))
    if args.init_from and not (earlier or args.eval_only):
        take_weights(args, agent, load_checkpoint(args.init_from))
    agent.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if getattr(args, "bfloat16", False) and lacks_bfloat16(device):
        hunter_env.warn("This CPU has no bfloat16 instructions, so the encoder runs in float32, which is faster here.")
    return agent, earlier


def lacks_bfloat16(device: torch.device) -> bool:
    return device.type == "cpu" and is_x86_without_bfloat16()


def is_x86_without_bfloat16() -> bool:
    return torch.backends.cpu.get_cpu_capability().startswith("AVX") and not torch.cpu._is_avx512_bf16_supported()


def take_weights(args: Args, agent: Agent, source: dict[str, Any]) -> None:
    """For --init-from. The optimiser and the count of steps start afresh."""
    weights, theirs = source["agent"], changes(stored_args(source), args)
    network = "encoder num_heads num_queries ocmr residual category_input layer_norm head_width norm_value".split()
    misfits = [f"{flag(name)} {theirs[name]} (not {getattr(args, name)})" for name in network if name in theirs]
    if len(weights["actor.bias"]) != agent.actor.out_features:
        misfits.append(f"{len(weights['actor.bias'])} actions (not {agent.actor.out_features})")
    if "_extra_state" in weights and weights["_extra_state"]["id"] != detector_id(agent):
        misfits.append("another --detector")
    if misfits:
        preset = source["args"]["preset"]
        raise SystemExit(f"--init-from {args.init_from} was trained with {', '.join(misfits)}, under --preset {preset}")
    try:
        agent.load_state_dict(weights)
    except RuntimeError as error:
        raise SystemExit(f"--init-from {args.init_from} has another network: {' '.join(str(error).split())}") from None


def detector_id(agent: Agent) -> str | None:
    return (getattr(agent, "detector_file", None) or {}).get("id")


def result_without_training(args: Args, agent: Agent, earlier: dict[str, Any] | None) -> dict[str, Any] | None:
    """The result of --eval-only or of a finished run. None if there is training to do."""
    if args.eval_only:
        return evaluate_checkpoint(args, agent)
    if earlier and earlier["kind"] == "result":
        print(f"{args.run_dir} is finished. To evaluate it again, add --eval-only.")
        return earlier
    if args.preset == "paper" and agent.actor.weight.is_cpu:
        print("The paper preset takes hours on a CPU. For minutes, use --preset quick.", flush=True)
    return None


def first_inputs(run: "Run", agent: Agent, games: hunter_env.Episodes) -> tuple[Tensor, ...]:
    """What the agent saw when the run stopped, or else the start of new episodes. Also notes a new run's origin."""
    if run.args.init_from and "started_from" not in run.kept:
        source = load_checkpoint(run.args.init_from)
        settings = changes(replace(stored_args(source), seed=Args.seed), Args())  # so that seeds can share a row
        origin = {"env_id": source["args"]["env_id"], "steps": source["step"], "settings": fingerprint(settings)}
        run.kept["started_from"] = origin
        run.save()
    if games.under_way:
        return tuple(x.to(agent.actor.weight.device) for x in run.kept["inputs"])
    return perceive(agent, games.reset())


def record(run: "Run", agent: Agent, games: hunter_env.Episodes, rollout: Rollout, scalars: dict[str, float]) -> None:
    """After each update: evaluate if it is time to, then log and save."""
    args, curves = run.args, run.kept.setdefault("eval_curves", {})
    if games.steps == run.total or games.steps // args.eval_every > run.step // args.eval_every:
        for env_id, score in evaluate(args, agent, final=False).items():
            scalars[f"eval/{env_id}"] = score["return_mean"]
            curves.setdefault(env_id, []).append([games.steps, score["return_mean"]])
    run.kept["inputs"] = rollout.next_inputs
    run.advance(games.steps, scalars | games.scalars())


def conclude(run: "Run", agent: Agent, games: hunter_env.Episodes) -> dict[str, Any]:
    scores = evaluate(run.args, agent, videos=run.folder / "videos")
    findings = {"eval": scores, "eval_curves": run.kept["eval_curves"], **games.summary()}
    findings |= {"detector_id": detector_id(agent), "started_from": run.kept.get("started_from")}
    return write_result(run.folder, run.args, run.total, run.seconds, findings)


# ----------------------------------------------------------------------------------------------------------- Evaluation


def load_agent(path: str | Path, device: str = "cpu") -> Agent:
    """The trained agent in a run's folder, or in a checkpoint file."""
    checkpoint = load_checkpoint(path)
    weights = checkpoint["agent"]
    handed = {"detector_file": weights["_extra_state"]} if "_extra_state" in weights else {}
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers are not ours to use
        agent = Agent(stored_args(checkpoint), len(weights["actor.bias"]), **handed)
    agent.load_state_dict(weights)
    return agent.to(pick_device(device), memory_format=torch.channels_last)  # type: ignore[call-overload]


def choose_actions(agent: Agent, frames: np.ndarray, greedy: bool) -> Any:
    """One frame (64, 64, 3) uint8 -> an int; a batch (N, 64, 64, 3) -> an array. `greedy` takes the likeliest."""
    frames = np.asarray(frames)
    if frames.dtype != np.uint8 or frames.shape[-3:] != hunter_env.FRAME_SHAPE or frames.ndim > 4 or not frames.size:
        raise ValueError(
            f"an agent takes uint8 frames of shape (64, 64, 3) or (N, 64, 64, 3), not {frames.dtype} {frames.shape}; "
            "hunter_env.to_frame resizes an RGB picture"
        )
    batch = frames.reshape(-1, *hunter_env.FRAME_SHAPE).copy()  # torch takes no flipped or read-only view
    logits, _ = predict(agent, perceive(agent, batch))
    actions = (logits.argmax(1) if greedy else sample_actions(logits)).numpy()
    return actions if frames.ndim == 4 else int(actions[0])


def evaluate(args: Args, agent: Agent, final: bool = True, videos: Path | None = None) -> dict[str, Any]:
    """Play the evaluation tasks, leaving the training's random numbers untouched."""
    policy = functools.partial(agent.act, greedy=args.greedy)
    scores = {}
    for env_id in args.eval_env_ids:
        episodes = math.ceil((args.eval_episodes or hunter_env.default_episodes(env_id)) / (1 if final else 5))
        gif = videos / gif_name(args, env_id) if videos and args.capture_video else None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            scores[env_id] = hunter_env.evaluate(policy, env_id, episodes, gif=gif, view=getattr(agent, "view", None))
    if final:
        print(hunter_env.beside_references(scores))
    return scores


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


@torch.no_grad()
def inner_view(agent: Agent, frames: np.ndarray) -> dict[str, Any]:
    """What --capture-video shows beside the frames: the arguments of `hunter_env.draw_view`."""
    pixels, category = perceive(agent, frames)
    cells = agent.norm(encode(agent.encoder, pixels, agent.args.bfloat16))
    attention = agent.ocmr.attention.weights(agent.with_category(cells, category))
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


def checkpoint_path(args: Args) -> Path:
    if not args.pretrained:
        return Path(args.run_dir, "checkpoint.pt")
    path = WEIGHTS / f"{SCRIPT}-agent.pt"
    if not path.exists():
        raise SystemExit(f"--pretrained: no trained agent ships for {SCRIPT}.py; there is one for ocarl_ppo.py")
    return path


def load_checkpoint(path: str | Path) -> dict[str, Any]:
    """`path` is a run's folder or the file itself."""
    return load(Path(path, "checkpoint.pt") if Path(path).is_dir() else Path(path), "checkpoint")


def stored_args(contents: dict[str, Any]) -> Args:
    """The settings in a file. A flag that is newer than the file takes its default."""
    known = vars(Args())
    if gone := [f"{flag(name)} {value}" for name, value in contents["args"].items() if name not in known]:
        hunter_env.warn(f"The run was made with {', '.join(gone)}, which {SCRIPT}.py no longer has: it is ignored.")
    return Args(**{name: value for name, value in contents["args"].items() if name in known})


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
        "encoder": "patch",
        "total_timesteps": 614_400,
        "learning_rate": 2e-3,
        "anneal_lr": True,
        "num_envs": 32,
        "num_steps": 32,
        "gamma": 0.98,
        "gae_lambda": 0.85,
        "num_minibatches": 16,
        "update_epochs": 1,
        "ent_coef": 0.02,
        "vf_coef": 0.1,
        "eval_every": 61_440,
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


def apply_preset(argv: list[str] | None, preset: Any, values: dict[str, Any]) -> Args:
    """The flags, over a preset with these values."""
    base = Args(preset=preset, preset_values=values, **values)
    args = read_flags(argv, base)
    args.env_id = hunter_env.canonical_id(args.env_id)
    if args.pretrained:
        args.eval_only, args.run_dir = True, args.run_dir or "runs/pretrained"
    args.run_dir = args.run_dir or default_folder(args, base, args.env_id, SCRIPT, preset, args.seed)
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
    """Flags override the preset or, with --eval-only, the checkpoint's settings."""
    preset = read_flags(argv, Args()).preset
    args = keep_begun_preset(argv, apply_preset(argv, preset, PRESETS[preset]))
    if args.eval_only:
        saved = stored_args(load(checkpoint_path(args), "checkpoint"))
        saved = replace(saved, run_dir=args.run_dir, device="auto", eval_only=True, capture_video=False, track=False)
        args = read_flags(argv, saved)
        args.env_id = hunter_env.canonical_id(args.env_id)
        if args.pretrained and (changed := changes(args, saved)):
            names = ", ".join(map(flag, changed))
            raise SystemExit(
                f"--pretrained plays a trained agent, so {names} cannot change: name tasks with --eval-env-ids"
            )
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
