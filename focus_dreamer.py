"""FOCUS: an object-centric world model (Ferraro et al. 2025), adapted from robot arms to grid games.

    python focus_dreamer.py --preset quick                       # masks from Hunter's true grid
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
import signal
import sys
import time
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import hunter_env

SCRIPT, FORMAT = Path(__file__).stem, 1  # FORMAT numbers the layout of every file written here


def whole_number(words: list[str]) -> int:
    if not float(words[0]).is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(float(words[0]))


Int = Annotated[  # an int flag that also takes 1e6
    int,
    tyro.constructors.PrimitiveConstructorSpec(1, "INT", whole_number, lambda x: type(x) is int, lambda x: [f"{x}"]),
]


@dataclass
class Args:
    """Train FOCUS. The defaults shown are the original's. The same command again resumes a stopped run."""

    method: Literal["focus", "random", "dreamer"] = "focus"  # or: explore at random; or: no objects and no exploration
    detector: str | None = None  # masks from this detector.pt, or the "shipped" one; by default, Hunter's true grid
    pretrained: str | None = None  # only fine-tune, from a run's pretrained.pt and with that run's settings
    explore: str = ""  # the slots in r_expl, such as cow or 1,3; by default zombie and cow, or all that are detected
    model: Literal["paper", "flat", "grid"] = "paper"  # the original's sizes; a small one; a small one for each cell

    env_id: str = "Hunter-Z4C4-v0"  # Hunter-ZmCn[-ZmCn...]-v0, Crafter-v0, or module:Id for any Gymnasium game
    preset: Literal["paper", "quick"] = "paper"  # the paper's settings or the laptop recipe; other flags override it
    seed: Int = 1  # seeds the weights, the games and the actions
    total_timesteps: Int = 1_050_000  # steps of all phases together, rounded down to a multiple of --num-envs
    pretrain_share: float = 1 / 1.05  # the share of those steps that is pre-training; the rest is fine-tuning
    warmup_share: float = 0.0  # the share, within pre-training, with random actions and only the model learning
    learning_starts: Int = 2000  # steps before the first update, and again once the replay is emptied
    train_frequency: Int = 5  # tau: steps between updates
    num_envs: Int = 5  # games played side by side
    buffer_size: Int = 500_000  # steps that the replay holds
    batch_size: Int = 32  # windows in a batch
    batch_length: Int = 32  # steps in a window
    num_starts: Int = 1024  # states of the batch from which to imagine
    horizon: Int = 15  # steps to imagine
    neighbours: Int = 30  # nearest particles in r_expl
    learning_rate: float = 3e-4  # Adam's step size for the world model
    policy_lr: float = 8e-5  # and for the actors and critics
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # lambda of the lambda-returns
    ent_coef: float = 3e-3  # weight of the entropy bonus
    head_coef: float = 1.0  # weight of the reward and continuation losses
    max_grad_norm: float = 100.0  # gradients are clipped to this norm

    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto takes the best at hand
    run_dir: str = ""  # the run's folder; by default under runs/, named after the settings
    save_every: Int = 10_000  # steps between checkpoints
    eval_every: Int = 50_000  # steps between evaluations during training, which play a fifth of --eval-episodes
    eval_env_ids: tuple[str, ...] = ()  # tasks to evaluate on; by default the training task, and Z4C4 for Hunter
    eval_episodes: Int | None = None  # episodes a task in the final evaluation; by default 500 for Hunter, else 50
    eval_only: bool = False  # evaluate the checkpoint in --run-dir, with its own settings, into its eval/ folder
    capture_video: bool = False  # save GIFs of the final evaluation under videos/

    # Flags that start like this leave training as it is, and so may differ when a run is resumed or evaluated.
    FREE: ClassVar = ("device", "run_dir", "save_every", "eval_", "capture_video")


PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "quick": {
        **{"model": "grid", "total_timesteps": 64_000, "pretrain_share": 0.7, "warmup_share": 0.4},
        **{"learning_starts": 1024, "train_frequency": 16, "num_envs": 16, "eval_every": 6400},
        **{"batch_size": 8, "batch_length": 8, "num_starts": 64, "horizon": 4, "gae_lambda": 0.6},
        **{"learning_rate": 3e-3, "policy_lr": 2e-3, "gamma": 0.9, "ent_coef": 0.015, "head_coef": 40.0},
    },
}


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


class Detector(nn.Module):
    """The inference half of SPACE (Eq. 1): each cell of an 8x8 grid proposes one box. Lengths are in pixels."""

    cell_centres: Tensor

    def __init__(self, num_categories: int, relative: bool = False) -> None:
        super().__init__()
        self.relative = relative
        self.grid = nn.Sequential(
            *(nn.Conv2d(3, 16, 4, stride=4), nn.GroupNorm(4, 16), nn.ReLU(inplace=True)),
            *(nn.Conv2d(16, 32, 4, stride=2, padding=1), nn.GroupNorm(8, 32), nn.ReLU(inplace=True)),
            *(nn.Conv2d(32, 64, 1), nn.GroupNorm(8, 64), nn.ReLU(inplace=True)),
            nn.Conv2d(64, 11, 1),  # z_pres's logit; the means, then the deviations, of scale (2), shift (2) and depth
        )
        self.what = nn.Sequential(nn.Linear(192, 128), nn.CELU(), nn.Linear(128, 32))  # z_what's means and deviations
        self.category = nn.Linear(192, num_categories)  # Eq. 2: PCA and the nearest centre, folded into one layer
        centres = torch.arange(4.0, 64, 8)
        self.register_buffer("cell_centres", torch.cartesian_prod(centres, centres).flip(1), persistent=False)  # x, y

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The K surest boxes, surest first, with no sampling. K is just enough for the fullest of the B images.

        Returns whether each holds an object (B, K), its centre and size (B, K, 2) and its glimpse (B, K, 192).
        """
        logit, mean, _ = self.propose(images)
        probability, cell = logit.sigmoid().sort(dim=1, descending=True, stable=True)
        present = probability >= 0.8  # tau
        count = max(1, int(present.sum(1).max()))
        centre, size = (x.take_along_dim(cell[:, :count, None], 1) for x in self.boxes(mean))
        return present[:, :count], centre, size, self.crop(images, centre, size)

    def propose(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        out = self.grid(images).flatten(2).mT  # (B, 64, 11)
        return 8.8 * out[..., 0].tanh(), out[..., 1:6], out[..., 6:]

    def boxes(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.cell_centres + 8 * z[..., 2:4].tanh(), 64 * z[..., :2].sigmoid()

    def crop(self, images: Tensor, centre: Tensor, size: Tensor) -> Tensor:
        """The 8x8 glimpse x_ij of every box, with one `grid_sample` per frame."""
        points = (centre / 32 - 1)[..., None] + size[..., None] * ((self.cell_centres.T.contiguous() - 32) / 2048)
        return F.grid_sample(images, points.mT, align_corners=False).transpose(1, 2).flatten(2)

    def appearance(self, images: Tensor, glimpse: Tensor) -> Tensor:
        """What Eq. 2 clusters: the glimpses or, where the light changes, how they differ from the frame's ground."""
        if not self.relative:
            return glimpse
        ground = images[..., 2::4, 2::4].flatten(2).sort().values[..., 128]  # (B, 3): the median colour
        return F.normalize(glimpse**2 - ground.repeat_interleave(64, 1)[:, None] ** 2, dim=2)  # squares undo gamma


def to_images(frames: Tensor) -> Tensor:
    """Frames (B, 64, 64, 3) uint8 -> images (B, 3, 64, 64) in [0, 1], channels last in memory, as convolutions like."""
    return frames.permute(0, 3, 1, 2).float().div_(255)


def label_cells(detector: Detector, images: Tensor, side: int = 8) -> Tensor:
    """The extended category (Section 3.1) of each cell of `side` pixels, (B, cells): 0 background, else 1 to C."""
    present, centre, _, glimpse = detector(images)
    category = 1 + detector.category(detector.appearance(images, glimpse)).argmax(2)  # Eq. 2
    across = 64 // side
    x, y = (centre / side).long().clamp(0, across - 1).unbind(2)  # a box labels the cell that holds its centre...
    claim = present * (category + 256 * torch.arange(x.shape[1], 0, -1, device=x.device))  # ...and the surer one wins
    return claim.new_zeros(len(claim), across**2).scatter_reduce(1, across * y + x, claim, "amax") % 256


def find_detector(args: Args) -> dict[str, Any]:
    """The contents of the detector's file. A run that has begun keeps the copy in its checkpoint."""
    game, checkpoint = hunter_env.game_of(args.env_id), Path(args.run_dir, "checkpoint.pt")
    path = Path(args.detector or Path(__file__).resolve().with_name("ocarl_weights") / f"{game.lower()}.pt")
    if checkpoint.exists():
        found = load(checkpoint, "checkpoint")["agent"]["_extra_state"]
        if args.detector and path.exists() and not args.eval_only and load(path, "detector")["id"] != found["id"]:
            raise SystemExit(f"--detector {path} has changed since {args.run_dir} began: choose another --run-dir")
    elif args.detector or path.exists():
        found = load(path, "detector")
    else:
        folder = f"runs/detector-{hunter_env.file_name(game)}"
        command = shlex.join(["python", "space_pretrain.py", "--env-id", args.env_id, "--run-dir", folder])
        raise SystemExit(f"no detector ships for {game}: run `{command}`, then add `--detector {folder}/detector.pt`")
    for env_id in (args.env_id, *args.eval_env_ids):
        if found["game"] not in (None, hunter_env.game_of(env_id)):
            raise SystemExit(f"the detector {path} was made for {found['game']}, not {env_id}: see space_pretrain.py")
    return found


# ------------------------------------------------------------------------------------------------------ The world model


def linear(inputs: int, outputs: int, gain: float = 2**0.5) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def relu_mlp(*widths: int) -> nn.Sequential:
    """Layers with a ReLU after each. They act on the last axis, and so on each cell alike."""
    return nn.Sequential(*(x for a, b in itertools.pairwise(widths) for x in (linear(a, b), nn.ReLU(inplace=True))))


class Dense(nn.Sequential):
    """An MLP of a state and, if given, a one-hot action."""

    def forward(self, x: Tensor, action: Tensor | None = None) -> Tensor:
        return super().forward(x if action is None else torch.cat([x, action[..., None, :]], -1))


class Spread(nn.Module):
    """Two layers for each cell alike. Between them, each channel is convolved with a kernel that spans the board."""

    offsets: Tensor

    def __init__(self, inputs: int, width: int, num_actions: int = 0) -> None:
        super().__init__()
        self.first, self.second = linear(inputs, width), linear(width, width)
        nn.init.constant_(self.first.bias, -0.5)  # with centred inputs, only cells that stand out send anything
        start = torch.zeros(8, 15, 15)  # at first a channel reads its own cell, a neighbour, or all cells on one side
        start[:3, 7, 7] = start[3:6, 7, 8] = start[6:, 7, 8:] = 1
        self.kernel = nn.Parameter(torch.cat([start.rot90(turns, (1, 2)) for turns in range(4)]).view(width, -1))
        self.gates = nn.Parameter(0.5 + 0.5 * torch.randn(width, num_actions))  # an action lets some channels through
        cells = torch.cartesian_prod(torch.arange(8), torch.arange(8))
        rows, columns = (cells[:, None] - cells + 7).unbind(2)
        self.register_buffer("offsets", (15 * rows + columns).flatten(), persistent=False)

    def forward(self, x: Tensor, action: Tensor | None = None) -> Tensor:
        """(..., 64, inputs) -> (..., 64, width). As a 64x64 matrix, the convolution trains far faster than `conv2d`."""
        centred = (x - x.mean(-2, keepdim=True)).flatten(0, -2)
        y = torch.addmm(self.first.bias[:, None], self.first.weight, centred.T).relu_()  # channels first
        y = y.view(len(y), -1, 64) @ self.kernel.index_select(1, self.offsets).view(-1, 64, 64)
        y = y if action is None else y * (self.gates @ action.flatten(0, -2).T.float())[..., None]
        return self.second(y.flatten(1).T).relu_().view(*x.shape[:-1], -1)


class Head(nn.Module):
    """States (..., cells, features) -> (..., outputs): four hidden layers, with the cells pooled after the second."""

    def __init__(self, sizes: Sizes, outputs: int, gain: float, num_actions: int = 0) -> None:
        super().__init__()
        s, (before, after) = sizes.categoricals * sizes.classes + sizes.hidden, sizes.head
        self.cells = (
            Spread(s, before, num_actions) if sizes.cells > 1 else Dense(relu_mlp(s + num_actions, before, before))
        )
        self.pooled = nn.Sequential(relu_mlp(before, after, after), linear(after, outputs, gain))

    def forward(self, states: Tensor, action: Tensor | None = None) -> Tensor:
        return self.pooled(self.cells(states, action).max(-2).values)


class RSSM(nn.Module):
    """The recurrent state-space model of Dreamer. A state joins z, one-hot categoricals, and h, a GRU's memory."""

    def __init__(self, sizes: Sizes, num_actions: int, embedding: int) -> None:
        super().__init__()
        self.sizes, z, h = sizes, sizes.categoricals * sizes.classes, sizes.hidden
        self.state_shape = (sizes.cells, z + h)
        self.inputs = Spread(z, h, num_actions) if sizes.cells > 1 else Dense(relu_mlp(z + num_actions, h))
        self.gates = nn.Sequential(linear(2 * h, 3 * h), nn.LayerNorm(3 * h))
        self.prior = nn.Sequential(relu_mlp(h, h), linear(h, z, 1))
        self.posterior = nn.Sequential(relu_mlp(h + embedding, h), linear(h, z, 1), norm := nn.LayerNorm(z))
        nn.init.constant_(norm.weight, 2)  # unbounded logits saturate early, with two kinds of object in one class

    def forward(self, state: Tensor, action: Tensor, embedding: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The state after a one-hot action, and z's distribution: the posterior or, with no frame, the prior."""
        z, h = state[..., : -self.sizes.hidden], state[..., -self.sizes.hidden :]
        reset, candidate, update = self.gates(torch.cat([self.inputs(z, action), h], 2)).chunk(3, 2)
        h = h.lerp((reset.sigmoid() * candidate).tanh(), (update - 1).sigmoid())
        probs = self.probs(self.prior(h) if embedding is None else self.posterior(torch.cat([h, embedding], 2)))
        drawn = (probs.detach().cumsum(-1)[..., :-1] < torch.rand_like(probs[..., :1])).sum(-1, keepdim=True)
        z = (probs - probs.detach()).scatter_add(-1, drawn, torch.ones_like(probs[..., :1]))  # straight-through
        z = z.flatten(2) * (4 if self.sizes.categoricals == 1 else 1)  # h would drown a lone 1
        return torch.cat([z, h], 2), probs

    def probs(self, logits: Tensor) -> Tensor:
        floor = 0.001 / self.sizes.cells  # a little of the uniform distribution keeps the KL finite
        return (1 - floor) * logits.unflatten(-1, (-1, self.sizes.classes)).softmax(-1) + floor / self.sizes.classes

    def kl_loss(self, states: Tensor, posterior: Tensor) -> Tensor:
        """L_KL pulls the prior to the posterior five times as hard as the other way, and neither below one nat."""
        prior = self.probs(self.prior(states[..., -self.sizes.hidden :]))
        pulls = ((0.5, posterior.detach(), prior), (0.1, posterior, prior.detach()))
        return torch.stack([w * (q * (q / p).log()).sum((-3, -2, -1)).mean().clamp(min=1) for w, q, p in pulls]).sum()


class ObjectDecoder(nn.Module):
    """States -> a latent o_k for each of K slots -> its mask and its colours, for each patch of `side` pixels."""

    def __init__(self, sizes: Sizes, num_slots: int, side: int) -> None:
        super().__init__()
        self.side, (*hidden, latent) = side, sizes.extractor
        self.embed = linear(sizes.categoricals * sizes.classes + sizes.hidden, hidden[0])
        self.slots = nn.Parameter(torch.randn(num_slots, 1, hidden[0]))  # the first layer's weights for onehot(k)
        self.extractor = nn.Sequential(nn.ReLU(inplace=True), relu_mlp(*hidden), linear(hidden[-1], latent, 1))
        if side == 8:
            self.body = nn.Sequential(nn.Unflatten(1, (64, 8)), relu_mlp(8, 16))
        else:  # the original's, from a 1x1 map to 64x64 pixels
            self.body = nn.Sequential(
                nn.Unflatten(1, (latent, 1, 1)),
                *(nn.ConvTranspose2d(latent, 192, 5, 2), nn.ELU(), nn.ConvTranspose2d(192, 96, 5, 2), nn.ELU()),
                *(nn.ConvTranspose2d(96, 48, 6, 2), nn.ELU(), nn.ConvTranspose2d(48, 4, 6, 2)),
            )
        self.mask, self.rgb = (linear(4 if side == 1 else 16, n, 0.1) for n in (1, 3 * side**2))

    def extract(self, states: Tensor, slots: list[int] | slice = slice(None)) -> Tensor:
        """The object latent extractor: states (B, cells, features) -> o (B, K, latent)."""
        return self.extractor(self.embed(states)[:, None] + self.slots[slots]).flatten(2)

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Log-masks (B, K, patches), and the features (B, K, patches, F) from which `rgb` makes the colours."""
        features = self.body(self.extract(states).flatten(0, 1)).unflatten(0, (len(states), -1))
        features = features.flatten(3).mT if self.side == 1 else features
        return self.mask(features)[..., 0].log_softmax(1), features

    def losses(self, states: Tensor, frames: Tensor, masks: Tensor) -> dict[str, Tensor]:
        """L_mask, with a patch weighted by its side, and L_rgb. `masks` (B, 8, 8) gives each cell's slot."""
        log_masks, features = self(states)
        owner = masks.repeat_interleave(8 // self.side, 1).repeat_interleave(8 // self.side, 2).flatten(1)
        # The given masks zero every other slot's error, so only the owner's colours are worked out.
        colours = self.rgb(features.take_along_dim(owner[:, None, :, None], 1)[:, 0])
        return {
            "mask": self.side * F.nll_loss(log_masks, owner, reduction="sum") / len(states),
            "rgb": F.mse_loss(colours, to_patches(frames, self.side), reduction="sum")
            / (2 * log_masks[..., 0].numel()),
        }

    def paint(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Masks (B, K, 64, 64, 1) and colours (B, K, 64, 64, 3), both in [0, 1]."""
        log_masks, features = self(states)
        patches = torch.cat([log_masks.exp()[..., None].expand(-1, -1, -1, 3 * self.side**2), self.rgb(features)])
        pixels = patches.view(2, *log_masks.shape[:2], *[64 // self.side] * 2, self.side, self.side, 3)
        masks, colours = pixels.transpose(4, 5).reshape(2, len(states), -1, 64, 64, 3)
        return masks[..., :1], (colours + 0.5).clamp(0, 1)


def to_patches(frames: Tensor, side: int) -> Tensor:
    """Frames (B, 64, 64, 3) uint8 -> (B, patches, 3 * side * side) in [-0.5, 0.5]."""
    patches = frames.reshape(-1, 64 // side, side, 64 // side, 3 * side).transpose(2, 3)
    return patches.reshape(len(frames), -1, 3 * side**2).float().div_(255).sub_(0.5)


class WorldModel(nn.Module):
    def __init__(self, args: Args, num_actions: int, num_slots: int, proprioception: bool) -> None:
        super().__init__()
        self.args, self.num_actions, sizes = args, num_actions, SIZES[args.model]
        layers: list[tuple[nn.Module, ...]]
        if args.model == "paper":
            layers = [(nn.Conv2d(a, b, 4, stride=2), nn.ELU()) for a, b in itertools.pairwise((3, 48, 96, 192, 384))]
            seen, felt = 1536, [400] * 4  # the width of the frame's code, and of the layers that encode q
        else:
            layers = [(linear(a, b), nn.LayerNorm(b), nn.ReLU()) for a, b in itertools.pairwise((192, 32, 16))]
            seen, felt = 16 * 64 // sizes.cells, [sizes.hidden // 4]
        self.encoder = nn.Sequential(*itertools.chain(*layers))
        self.q_encoder = relu_mlp(16, *felt) if proprioception else None
        self.q_head = Head(sizes, 16, 1) if proprioception else None
        self.rssm = RSSM(sizes, num_actions, seen + felt[-1] * proprioception)
        self.decoder = ObjectDecoder(sizes, num_slots, side=1 if args.model == "paper" else 8)
        self.reward_head, self.continue_head = (Head(sizes, 1, 0, num_actions) for _ in range(2))

    def encode(self, frames: Tensor) -> Tensor:
        """Frames (B, 64, 64, 3) -> e (B, cells, embedding)."""
        pixels = to_images(frames) - 0.5 if self.args.model == "paper" else 4 * to_patches(frames, 8)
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
        action = F.one_hot(actions, self.num_actions)
        reward = self.reward_head(states if on_task else states.detach(), action)
        return reward[..., 0], self.continue_head(states, action)[..., 0]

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
        reward, goes_on = self.outcome(states[:-1], batch["action"][1:], on_task)
        weight = self.args.head_coef * ~batch["first"][1:]  # no action leads to a new episode
        terms["reward"] = (weight * (reward - batch["reward"][1:]).square()).mean() / 2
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
        return self.average.lerp_(value, self.count.add_(1).reciprocal().clamp(min=0.01)).clone()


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
            "critic": (weights * (self.critic(states[:-1])[..., 0] - returns).square()).mean() / 2,
        }


def sample_actions(logits: Tensor) -> Tensor:
    """By the Gumbel-max trick, on the CPU: one generator then holds all of a run's randomness, on any device."""
    return (logits.cpu() - torch.empty(logits.shape).exponential_().log()).argmax(1)


class Agent(nn.Module):
    """The world model, the task actor-critic and, for FOCUS itself, the exploration actor-critic."""

    def __init__(self, args: Args, num_actions: int, detector_file: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.args, self.detector_file, self.detector = args, detector_file, None
        self.names, explored = list(hunter_env.HUNTER_KINDS), ["zombie", "cow"]
        if detector_file:
            self.names, explored = ["background", *detector_file["names"]], detector_file["names"]
            self.detector = Detector(len(explored), detector_file["relative"]).requires_grad_(False)
            self.detector.load_state_dict(detector_file["weights"])
        asked = {*args.explore.split(",")} if args.explore else {*explored}
        self.explored = [k for k, name in enumerate(self.names) if k and {name, str(k)} & asked]
        if unknown := asked - {x for k in self.explored for x in (str(k), self.names[k])}:
            known = ", ".join(f"{k} ({name})" for k, name in enumerate(self.names) if k)
            raise SystemExit(f"--explore {min(unknown)} is none of the objects' slots: {known}")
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
            return np.zeros((len(frames), 8, 8), np.uint8)
        if self.detector is None:
            return hunter_env.read_grids(frames)
        return (
            label_cells(self.detector, to_images(torch.from_numpy(frames).to(self.device))).view(-1, 8, 8).cpu().numpy()
        )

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
        objects = self.model.decoder.extract(states.flatten(0, 1), self.explored)
        return object_entropy(objects, self.args.neighbours).view(states.shape[:2])[1:]

    def behaviour_loss(self, pair: ActorCritic, starts: Tensor) -> dict[str, Tensor]:
        states, actions, logits = self.imagine(pair, starts)
        with torch.no_grad():
            if pair is self.explorer:  # centred and endless, so that neither living nor dying pays by itself
                rewards = self.exploration_reward(states)
                rewards = (rewards - self.reward_mean(rewards.mean())) / (
                    self.reward_std(rewards.std(correction=0)) + 1e-8
                )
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


class Player:
    """A policy for `hunter_env` that carries each game's state from frame to frame."""

    def __init__(self, agent: Agent, pair: ActorCritic | None) -> None:
        self.agent, self.pair = agent, pair
        self.memory: list[Tensor] = []  # the last state and one-hot action

    @torch.no_grad()
    def __call__(self, frames: np.ndarray) -> np.ndarray:
        model = self.agent.model
        e = model.encode(torch.from_numpy(frames).to(self.agent.device))
        nothing = e.new_zeros(len(e), *model.rssm.state_shape), e.new_zeros(len(e), model.num_actions)
        state = model.rssm(*([x.to(e.device) for x in self.memory] or nothing), e)[0]
        action = self.agent.choose(self.pair, state)[0]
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
        [("frame", "u1", (64, 64, 3)), ("masks", "u1", (8, 8)), ("action", "i8"), ("reward", "f4")]  # noqa: RUF005
        + [("terminal", "?"), ("first", "?")]
    )

    def __init__(self, num_envs: int, capacity: int) -> None:
        self.streams: list[deque[bytes]] = [deque(maxlen=capacity // num_envs) for _ in range(num_envs)]

    def add(self, envs: np.ndarray, **fields: Any) -> None:
        steps = np.zeros(len(envs), self.STEP)
        for name, values in fields.items():
            steps[name] = values
        for env, step in zip(envs, steps, strict=True):
            self.streams[env].append(zlib.compress(step.tobytes(), 1))

    def sample(self, size: int, length: int, device: torch.device) -> dict[str, Tensor]:
        """Windows, each field as (length, size, ...)."""
        streams = [self.streams[i] for i in torch.randint(len(self.streams), (size,)).tolist()]
        starts = [int(torch.randint(len(stream) - length + 1, ())) for stream in streams]
        packed = [stream[start + t] for t in range(length) for stream, start in zip(streams, starts, strict=True)]
        steps = np.frombuffer(b"".join(map(zlib.decompress, packed)), self.STEP).reshape(length, size)
        return {name: torch.from_numpy(steps[name].copy()).to(device) for name in self.STEP.names or ()}

    def clear(self) -> None:
        for stream in self.streams:
            stream.clear()

    def state_dict(self) -> dict[str, Any]:
        data = np.frombuffer(bytearray().join(itertools.chain(*self.streams)), np.uint8)
        return {"data": torch.from_numpy(data), "sizes": [list(map(len, stream)) for stream in self.streams]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        data = io.BytesIO(state["data"].numpy())
        for stream, sizes in zip(self.streams, state["sizes"], strict=True):
            stream.extend(map(data.read, sizes))


def train(args: Args) -> dict[str, Any]:
    """Train, resume or (with --eval-only) just evaluate the run that `parse_args` described. Returns its result."""
    if not args.eval_env_ids:
        raise ValueError("make the Args with parse_args, which applies the preset and checks them")
    device, earlier = pick_device(args.device), earlier_run(args)
    if earlier and earlier["kind"] == "result" and not args.eval_only:
        print(f"{args.run_dir} is finished. To evaluate it again, add --eval-only.")
        return earlier
    torch.manual_seed(args.seed)
    agent = make_agent(args).to(device)
    if args.eval_only:
        return evaluate_checkpoint(args, agent)
    if args.preset == "paper" and device.type == "cpu":
        print("The paper preset needs a GPU. On a CPU, use --preset quick.", flush=True)

    model, pairs = agent.model, {"task": agent.task} | ({"explorer": agent.explorer} if agent.explorer else {})
    groups: list[dict[str, Any]] = [{"params": model.parameters(), "weight_decay": 1e-6 / args.learning_rate}]
    groups += [{"params": pair.parameters(), "lr": args.policy_lr, "weight_decay": 0} for pair in pairs.values()]
    optimizer = torch.optim.AdamW(groups, args.learning_rate, eps=1e-5, fused=True)
    warmup_end, pretrain_end, total = phase_ends(args)
    games = hunter_env.Episodes(args.env_id, args.num_envs, total, args.seed, Path(args.run_dir, "stats.jsonl"))
    replay, player, everyone = Replay(args.num_envs, args.buffer_size), Player(agent, None), np.arange(args.num_envs)
    history: dict[str, list[Tensor]] = {}

    def learn(name: str, module: nn.Module, terms: dict[str, Tensor]) -> None:
        optimizer.zero_grad()  # the other modules have no gradient, so the step leaves them alone
        torch.stack(list(terms.values())).sum().backward()
        terms["grad_norm"] = nn.utils.clip_grad_norm_(module.parameters(), args.max_grad_norm)
        optimizer.step()
        for term, value in terms.items():
            history.setdefault(f"losses/{name}_{term}", []).append(value.detach())

    def begin_episodes() -> np.ndarray:
        frames, player.memory = games.reset(), []
        replay.add(everyone, frame=frames, masks=agent.label(frames), first=True)
        return frames

    parts = {"agent": agent, "optimizer": optimizer, "games": games, "replay": replay}
    with contextlib.closing(games), Run(args, total, earlier, **parts) as run:
        player.memory, curves = run.kept.get("memory", []), run.kept.setdefault("eval_curves", {})
        frames = run.kept["frames"].numpy() if games.under_way else begin_episodes()
        while games.steps < total:
            # Act and remember (lines 6-8, 23-25). Dreamer has no pre-training: it is on its task throughout.
            warming_up, on_task = games.steps < warmup_end, games.steps >= pretrain_end
            player.pair = None if warming_up else agent.task if on_task else agent.explorer
            action = player(frames)
            frames, reward, terminated, truncated, info = games.step(action)
            reached, ended = frames.copy(), np.flatnonzero(done := terminated | truncated)
            for env in ended:
                reached[env] = info["final_obs"][env]
            step = {"frame": reached, "action": action, "reward": reward, "terminal": terminated}
            replay.add(everyone, masks=agent.label(reached), **step)
            if done.any():
                replay.add(ended, frame=frames[ended], masks=agent.label(frames[ended]), first=True)
                player.restart(done)

            # Learn (lines 9-13, 26-29).
            before = games.steps - args.num_envs
            due = games.steps // args.train_frequency - before // args.train_frequency
            for _ in range(due if games.steps - on_task * pretrain_end >= args.learning_starts else 0):
                batch = replay.sample(args.batch_size, args.batch_length, device)
                terms, states = model.loss(batch, on_task)
                learn("model", model, terms)
                starts = states[~batch["terminal"]]
                starts = starts[torch.randperm(len(starts))[: args.num_starts]]
                for name in () if warming_up else ["task"] if on_task else pairs:
                    learn(name, pairs[name], agent.behaviour_loss(pairs[name], starts))

            # Hand over from pre-training to fine-tuning (lines 15-20).
            if games.steps == pretrain_end:
                modules = tree_map_only(Tensor, Tensor.cpu, agent.state_dict())
                store(run.folder / "pretrained.pt", "pretrained", args, {"agent": modules})
                run.kept["pretraining"] = {"steps": pretrain_end, **score_pretraining(args, agent)}
                replay.clear()
                frames = begin_episodes()

            # Log, evaluate and save.
            evaluating = games.steps == total or games.steps // args.eval_every > before // args.eval_every
            if evaluating or run.stop_signal or games.steps - run.step >= min(256, args.save_every):
                scalars = {tag: torch.stack(history.pop(tag)).mean().item() for tag in list(history)}
                if evaluating and all(map(math.isfinite, scalars.values())):
                    for env_id, score in evaluate(args, agent, final=False).items():
                        scalars[f"eval/{env_id}"] = score["return_mean"]
                        curves.setdefault(env_id, []).append([games.steps, score["return_mean"]])
                    run.writer.add_image("model", draw_model(agent, args.env_id), games.steps, dataformats="HWC")
                if games.steps == total:
                    replay.clear()  # the last checkpoint can do without it
                run.kept |= {"frames": torch.from_numpy(frames), "memory": player.memory}
                run.advance(games.steps, scalars | games.scalars())

    masks = "none" if args.method == "dreamer" else "detector" if agent.detector else "true grid"
    findings = {"masks": masks, "eval": evaluate(args, agent, videos=run.folder / "videos"), "eval_curves": curves}
    findings |= {"pretraining": run.kept.get("pretraining"), **games.summary()}
    return write_result(run.folder, args, total, run.seconds, findings)


def phase_ends(args: Args) -> tuple[int, int, int]:
    """The steps at which the warm-up, pre-training and the run end."""
    shares = args.warmup_share, 0 if args.method == "dreamer" else args.pretrain_share, 1
    warmup, pretraining, total = (round(x * args.total_timesteps) // args.num_envs * args.num_envs for x in shares)
    return warmup, pretraining, total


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
    for name in ("method", "model", "detector", "env_id"):
        was, now = saved["args"][name], getattr(args, name)
        if hunter_env.game_of(was) != hunter_env.game_of(now) if name == "env_id" else was != now:
            raise SystemExit(f"{args.pretrained} was trained with {flag(name)} {was}, and cannot serve for {now}")
    agent = Agent(args, num_actions, saved["agent"]["_extra_state"])
    agent.load_state_dict(saved["agent"])
    return agent


# ----------------------------------------------------------------------------------------------------------- Evaluation


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Repeatable, and leaves the training's random numbers untouched."""
    with torch.no_grad(), torch.random.fork_rng(devices=range(torch.cuda.device_count() * torch.cuda.is_initialized())):
        torch.manual_seed(0)
        yield


@aside()
def evaluate(args: Args, agent: Agent, final: bool = True, videos: Path | None = None) -> dict[str, Any]:
    """Play the evaluation tasks with the task actor. At the end, also draw the model and score its masks."""
    scores = {}
    for env_id in args.eval_env_ids:
        episodes = math.ceil((args.eval_episodes or hunter_env.default_episodes(env_id)) / (1 if final else 5))
        gif = videos / f"{hunter_env.file_name(env_id)}.gif" if videos and args.capture_video else None
        with aside():
            player = Player(agent, agent.task)
            scores[env_id] = hunter_env.evaluate(player, env_id, episodes, gif=gif, watch=player.drop)
        if videos and hunter_env.is_hunter(env_id) and args.method != "dreamer":
            scores[env_id]["iou"] = score_masks(agent, env_id, episodes)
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
        slots = np.zeros((len(actions), episodes, 8, 8), np.int64)
        for some in np.array_split(np.arange(episodes), math.ceil(episodes / 50)):
            for t, states in enumerate(watch_and_predict(agent, frames[:seen, some], actions[:, some], seen)):
                masks = agent.model.decoder(states)[0].exp().unflatten(2, (64 // agent.model.decoder.side, -1))
                slots[t, some] = F.adaptive_avg_pool2d(masks, 8).argmax(1).cpu().numpy()
        return kind_of_slot[slots]

    shuffled = np.concatenate([actions[:5], np.roll(actions[5:10], 1, axis=1)])  # another episode's actions
    ahead = {"open_loop": guess(actions[:10], 5), "shuffled": guess(shuffled, 5), "repeated": truth[[4] * 10]}
    scores = {"posterior": hunter_env.overlap(guess(actions, len(actions)), truth, running)}
    for (name, grids), t in itertools.product(ahead.items(), (5, 9)):
        scores[f"{name}_{t - 4}"] = hunter_env.overlap(grids[[t]], truth[[t]], running[[t]])
    return scores


@aside()
def score_pretraining(args: Args, agent: Agent) -> dict[str, Any]:
    """The task actor's return before fine-tuning, and how the explorer compares with uniform actions."""
    episodes, task = args.eval_episodes or hunter_env.default_episodes(args.env_id), Player(agent, agent.task)
    scores = {"eval": {args.env_id: hunter_env.evaluate(task, args.env_id, episodes, watch=task.drop)}}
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
def draw_model(agent: Agent, env_id: str) -> np.ndarray:
    """Rows: ten real frames; the model's, five reconstructed and five imagined; and each slot's masked colours."""
    frames, actions, running = hunter_env.record_random_play(env_id, 4, 10)
    longest = [running.sum(0).argmax()]
    states = watch_and_predict(agent, frames[:, longest], actions[:, longest], 5)[:, 0]
    masks, colours = agent.model.decoder.paint(states)
    slots = (255 * masks * colours).cpu().numpy()  # (10, K, 64, 64, 3)
    tiles = np.concatenate([frames[:, longest], slots.sum(1, keepdims=True), slots], 1).clip(0, 255).astype(np.uint8)
    columns = np.pad(tiles, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=255).reshape(10, -1, 66, 3)
    return np.hstack([*columns[:5], np.full_like(columns[0][:, :8], 255), *columns[5:]])


def evaluate_checkpoint(args: Args, agent: Agent) -> dict[str, Any]:
    checkpoint = load(Path(args.run_dir, "checkpoint.pt"), "checkpoint")
    agent.load_state_dict(checkpoint["agent"])
    asked = asdict(replace(args, device="", run_dir="", capture_video=False))  # each question gets a folder of its own
    folder = Path(args.run_dir, "eval", f"step-{checkpoint['step']}__{fingerprint(asked)}")
    scores = evaluate(args, agent, videos=folder / "videos")
    return write_result(folder, args, checkpoint["step"], checkpoint["seconds"], {"eval": scores})


# ---------------------------------------------------------------------------------------------------------- Bookkeeping


class Run(contextlib.ExitStack):
    """A run's folder while it trains: checkpoints of the `parts` and of `kept`, curves, progress and stop signals."""

    def __init__(self, args: Args, total: int, checkpoint: dict[str, Any] | None, **parts: Any) -> None:
        super().__init__()
        self.args, self.total, self.parts, self.folder = args, total, parts, Path(args.run_dir)
        self.step, self.seconds, self.stop_signal, self.status = 0, 0.0, 0, ""
        self.kept: dict[str, Any] = {}
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = self.enter_context((self.folder / ".lock").open("w"))
        try:
            os.lockf(lock.fileno(), os.F_TLOCK, 0)
        except BlockingIOError:
            raise SystemExit(f"another process is training in {self.folder}") from None
        except (AttributeError, OSError):
            pass  # Windows and some cluster file systems have no such locks
        if checkpoint:
            for name, part in parts.items():
                part.load_state_dict(checkpoint[name])
            self.step, self.seconds, self.kept = checkpoint["step"], checkpoint["seconds"], checkpoint["kept"]
            torch.set_rng_state(checkpoint["rng"])
            for log in self.logs():  # forget what was logged after the checkpoint, so that no step shows twice
                os.truncate(log, min(log.stat().st_size, checkpoint["logs"].get(log.name, 0)))
        else:
            self.save()
        self.writer = self.enter_context(SummaryWriter(self.folder))
        for number in (signal.SIGINT, signal.SIGTERM):  # only noted here: `advance` acts, when the state is whole
            self.callback(signal.signal, number, signal.signal(number, lambda n, _: setattr(self, "stop_signal", n)))
        print(f"{'Resuming' if self.step else 'Training'} at step {self.step:,} in {self.folder}", flush=True)
        self.bar = self.enter_context(tqdm(total=total, disable=None, bar_format="{percentage:3.0f}% {bar} {desc}"))
        self.began, self.printed = time.monotonic() - self.seconds, -math.inf

    def advance(self, step: int, scalars: dict[str, float]) -> None:
        """Record that training has reached `step`."""
        if broken := [tag for tag, value in scalars.items() if not math.isfinite(value)]:
            raise SystemExit(f"{broken[0]} is not finite: lower --learning-rate. The last good checkpoint is kept")
        due = step == self.total or step // self.args.save_every > self.step // self.args.save_every
        self.step, self.seconds, stop = step, time.monotonic() - self.began, self.stop_signal
        for tag, value in (scalars | {"charts/SPS": step / self.seconds}).items():
            self.writer.add_scalar(tag, value, step)
        if "charts/episodic_return" in scalars:
            self.status = f"return {scalars['charts/episodic_return']:.2f}, "
        left = tqdm.format_interval((self.total - step) * self.seconds / step)
        self.bar.desc = f"step {step:,} of {self.total:,}: {self.status}{step / self.seconds:,.0f} steps/s, {left} left"
        self.bar.update(step - self.bar.n)
        if self.bar.disable and (step == self.total or self.seconds > self.printed + 15):  # not a terminal
            print(self.bar.desc, flush=True)
            self.printed = self.seconds
        if due or stop:
            self.writer.flush()
            self.save()
        if stop:
            tqdm.write(f"Stopped and saved at step {step:,}. The same command resumes.", sys.stderr)
            raise SystemExit(128 + stop)

    def logs(self) -> list[Path]:
        return [*self.folder.glob("events.out.tfevents.*"), *self.folder.glob("stats.jsonl")]

    def save(self) -> None:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"step": self.step, "seconds": self.seconds, "kept": self.kept, "rng": torch.get_rng_state()}
        state["logs"] = {log.name: log.stat().st_size for log in self.logs()}
        store(self.folder / "checkpoint.pt", "checkpoint", self.args, tree_map_only(Tensor, Tensor.cpu, state))


def store(path: Path, kind: str, args: Args, contents: dict[str, Any]) -> None:
    """Write a file whole or not at all."""
    contents = {"format": FORMAT, "kind": kind, "script": SCRIPT, "args": asdict(args), **contents}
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
        if path.suffix != ".json" and zipfile.ZipFile(io.BytesIO(data)).testzip():  # torch.load skips the checksums
            raise zipfile.BadZipFile
        contents: Any = json.loads(data) if path.suffix == ".json" else torch.load(io.BytesIO(data), weights_only=True)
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


def earlier_run(args: Args) -> dict[str, Any] | None:
    """The result, or failing that the checkpoint, already in the run's folder. Its training settings must be ours."""
    for path in (Path(args.run_dir, "result.json"), Path(args.run_dir, "checkpoint.pt")):
        if path.exists():
            earlier = load(path, path.stem)
            if theirs := changes(Args(**earlier["args"]), args):
                were = ", ".join(f"{flag(name)} {old} (not {getattr(args, name)})" for name, old in theirs.items())
                raise SystemExit(f"{args.run_dir} holds a run with {were}: keep that, or choose another --run-dir")
            return earlier
    return None


def write_result(folder: Path, args: Args, steps: int, seconds: float, findings: dict[str, Any]) -> dict[str, Any]:
    packages, device = ("torch", "numpy", "scikit-learn", "gymnasium", "crafter"), pick_device(args.device)
    versions = {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in packages}
    hardware = {"cpu": torch.cpu.get_capabilities()["cpu_name"], "threads": torch.get_num_threads()}
    hardware["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    about = {"steps": steps, "steps_per_second": steps and steps / seconds, "versions": versions, "hardware": hardware}
    store(folder / "result.json", "result", args, about | findings)
    print(f"Wrote {folder / 'result.json'}")
    return load(folder / "result.json", "result")


def pick_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    at_hand = ["cuda"] * bool(gpus) + gpus + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name not in ("auto", *at_hand):
        raise SystemExit(f"--device {name} is not available here: choose from auto, {', '.join(at_hand)}")
    return torch.device(at_hand[0] if name == "auto" else name)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def fingerprint(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]


def changes(args: Args, base: Args) -> dict[str, Any]:
    """The training settings in which `args` differs from `base`."""
    return {name: x for name, x in asdict(args).items() if x != getattr(base, name) and not name.startswith(Args.FREE)}


def read_flags(argv: list[str] | None, defaults: Args) -> Args:
    """tyro, with its complaints on one line, and the range of every number checked."""
    with contextlib.redirect_stderr(io.StringIO()) as complaint:
        try:
            args = tyro.cli(Args, args=argv, default=defaults)
        except SystemExit as stop:
            text = re.sub(r"\x1b\[[\d;]*m|│|╭.*", "", complaint.getvalue()).split("─")[0]  # the box's first part
            raise SystemExit(stop.code and f"{' '.join(text.split())} (see --help)") from None
    for name, value in asdict(args).items():
        high = 1 if name in ("gamma", "gae_lambda") or name.endswith(("_prob", "_share")) else 2**31 - 1
        may_be_zero = high == 1 or name.endswith(("seed", "_coef", "background_components"))
        if type(value) in (int, float) and not (0 < value <= high or (value == 0 and may_be_zero)):
            raise SystemExit(f"{flag(name)} {value} must be {'at least' if may_be_zero else 'above'} 0, up to {high}")
    return args


def parse_args(argv: list[str] | None = None) -> Args:
    """Flags override the preset or, with --pretrained or --eval-only, the saved settings."""
    given = read_flags(argv, Args())
    base = Args(preset=given.preset, **PRESETS[given.preset])
    if given.pretrained and not given.eval_only:
        saved = Args(**load(Path(given.pretrained), "pretrained")["args"])
        _, pretraining, total = phase_ends(saved)
        base = replace(base := Args(preset=saved.preset, **PRESETS[saved.preset]), **changes(saved, base))
        base = replace(base, total_timesteps=total - pretraining or total, pretrain_share=0.0, warmup_share=0.0)
    args = read_flags(argv, base)
    args.env_id = hunter_env.canonical_id(args.env_id)
    if not args.run_dir:
        changed = changes(args, replace(base, env_id=args.env_id, seed=args.seed))
        name = f"{hunter_env.file_name(args.env_id)}__{SCRIPT}__{args.preset}__{args.seed}"
        args.run_dir = f"runs/{name}" + (f"__{fingerprint(changed)}" if changed else "")
    if args.eval_only:
        settings = load(Path(args.run_dir, "checkpoint.pt"), "checkpoint")["args"]
        args = read_flags(argv, replace(Args(**settings), run_dir=args.run_dir, device="auto", capture_video=False))
        args.env_id = hunter_env.canonical_id(args.env_id)
    args.eval_env_ids = hunter_env.evaluation_ids(args.env_id, args.eval_env_ids)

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
        raise SystemExit(str(error)) from None
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. The same command resumes from the last checkpoint.") from None


if __name__ == "__main__":
    main()
