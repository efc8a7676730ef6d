"""Category-aware object discovery (Section 3.1 and Appendix B of "Object-Category Aware Reinforcement Learning").

    python space_pretrain.py                          # Hunter
    python space_pretrain.py --env-id Crafter-v0
    python space_pretrain.py --frames screenshots/    # or frames.npy

Trains a small SPACE (Lin et al. 2020) on random play, clusters what it finds and writes `detector.pt`.
It learns from pixels alone. A game's true grid only scores the finished detector and names its categories.

From the paper to the code:
    Eq. 1       q(z_fg | x)          Detector, Foreground
    Appendix B  q(z_bg | x), ELBO    Background, Space
    Eq. 2       z_cat                cluster, label_cells
"""

import contextlib
import ctypes
import hashlib
import importlib.metadata
import io
import json
import math
import os
import platform
import re
import shlex
import shutil
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import filelock
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from PIL import Image, ImageDraw, ImageOps
from sklearn.cluster import KMeans
from sklearn.decomposition import IncrementalPCA
from sklearn.metrics import adjusted_mutual_info_score, adjusted_rand_score, silhouette_score
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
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
File = Annotated[str, read_by(os.path.expanduser, "PATH")]
Categories = Annotated[int | str, read_by(lambda word: count_or_auto(word), "INT|auto")]
Record = dict[str, Any]  # the contents of a file, or a part of them


@dataclass
class Settings:
    """What shapes training. A run is named, stored and compared by these."""

    env_id: str | None = None  # the game to watch, by default Hunter-Z4C4-v0; with --frames, the game that they show
    frames: File | None = None  # learn from a folder of screenshots or an .npy file of frames, not from random play
    num_frames: Annotated[int, within(int, 1, 10**6)] = 100_000  # of random play; the most to take from --frames
    num_categories: Categories = 4  # C of Eq. 2; auto picks 2 to 12 by silhouette
    object_size: Annotated[float, within(float, 0.01, 32)] = 8.3  # an object's side in the 64x64 frame
    background_components: Annotated[int, within(int, 0, 16)] = 0  # K of Appendix B; with 0, the median frame serves
    sigma: Positive = 0.1  # the background's pixel noise, 2/3 of the foreground's; lower finds fainter objects
    pca_components: Annotated[int, within(int, 1, 192)] = 4  # d of Eq. 2
    train_steps: Count = 2000  # gradient steps
    batch_size: Annotated[int, within(int, 1, 1024)] = 8  # frames per gradient step
    learning_rate: Positive = 1e-3  # Adam's step size; it falls to 0 over the last 30% of the steps
    seed: Annotated[int, within(int, 0)] = 1  # seeds the frames, the weights and the clustering
    exp_name: str = ""  # a name of your own, for the run's folder and its row in the report


@dataclass
class Args(Settings):
    """Train an object detector without labels. Each game has its own defaults. The same command again resumes a run."""

    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto takes a GPU with CUDA that works, or else the CPU
    run_dir: File = ""  # the run's folder; by default under runs/, named after the settings
    trust_code: bool = False  # go on with a run although this script or its game has changed since it began
    track: bool = False  # log to Weights & Biases too (pip install wandb)
    wandb_project_name: str = "ocarl"  # its project there
    wandb_entity: str | None = None  # and its team
    save_every: Count = 500  # gradient steps between checkpoints, beside the one every 20 seconds


PRESETS: dict[str, Record] = {  # by game
    "Hunter": {},
    "Crafter": {
        "num_categories": 8,
        "object_size": 7.0,
        "background_components": 3,
        "sigma": 0.05,
        "pca_components": 8,
        "train_steps": 15_000,
    },
    "other": {"num_categories": "auto", "num_frames": 20_000},
}

FRAME = 64  # a frame's side, in pixels
GRID = 8  # H and W: the cells across a frame
CELL = FRAME // GRID  # a cell's side, in pixels


def takes_shortcuts(x: Tensor) -> bool:
    """A CPU skips work where it can. A GPU does it all, being fastest with fixed shapes and no value read back."""
    return x.is_cpu


# ------------------------------------------------------------------------------------------- Finding objects (Eq. 1, 2)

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


# --------------------------------------------------------------------------------------------------- SPACE (Appendix B)


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.CELU(), nn.Linear(hidden, outputs))


def gaussian(parameters: Tensor) -> tuple[Tensor, Tensor]:
    """A layer's output -> mean and deviation."""
    mean, raw_std = parameters.chunk(2, -1)
    return mean, to_std(raw_std)


def to_std(raw_std: Tensor) -> Tensor:
    return F.softplus(raw_std) + 1e-4


def sample(mean: Tensor, std: Tensor) -> Tensor:
    return mean + std * torch.randn(std.shape).to(std.device)  # on the CPU, whose generator a checkpoint saves


def gaussian_kl(mean: Tensor, std: Tensor, prior_mean: Tensor | float = 0.0, prior_std: Tensor | float = 1.0) -> Tensor:
    """KL between diagonal Gaussians, summed over the last axis."""
    ratio = std / prior_std
    return (0.5 * (ratio**2 + ((mean - prior_mean) / prior_std) ** 2 - 1) - ratio.log()).sum(-1)


def bernoulli_kl(logit: Tensor, prior: float) -> Tensor:
    """Written out, because torch's own clamps a tiny prior."""
    on, off = F.logsigmoid(logit), F.logsigmoid(-logit)
    return on.exp() * (on - math.log(prior)) + off.exp() * (off - math.log1p(-prior))


def pixel_log_likelihood(images: Tensor, mean: Tensor, sigma: Tensor) -> Tensor:
    """ln N(pixel; mean, sigma) of whole pixels: (..., 3, 64, 64) -> (..., 64, 64)."""
    return (images - mean).square().sum(-3) / (-2 * sigma**2) - 3 * (sigma * math.sqrt(2 * math.pi)).log()


def ramp(progress: float, start: float, end: float) -> float:
    """0 until `start`, 1 from `end` on, and a straight line between."""
    return min(1.0, max(0.0, (progress - start) / (end - start)))


class Foreground(nn.Module):
    """Samples z_pres, z_where, z_depth and z_what for each cell (Eq. 1) and paints the objects."""

    SCALE, SHIFT, DEPTH = slice(0, 2), slice(2, 4), slice(4, 5)  # the parts of what `Detector.propose` gives

    def __init__(self, object_size: float, relative: bool) -> None:
        super().__init__()
        self.detector = Detector(1, relative)  # `cluster` fits its category layer after training
        self.decoder = mlp(WHAT, 128, 4 * GLIMPSE**2)  # z_what -> a sprite, RGB and alpha
        self.scale_prior = math.log(object_size / (FRAME - object_size))
        self.margin = CELL // 2 + round(object_size / 2)  # how far from its cell an object can reach

        # Boxes start on their cells, at the expected size, with deviations near 0.1.
        head: Any = self.detector.grid[-1]
        head.weight.data *= 0.1
        pres_logit, mean, raw_std = [0.0], [self.scale_prior, self.scale_prior, 0, 0, 0], [-2.25] * 5
        head.bias.data = torch.tensor(pres_logit + mean + raw_std)

    def forward(self, images: Tensor, progress: float) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Returns the colours (B, 3, 64, 64), alpha (B, 64, 64) and each latent's KL (B,)."""
        pres_logit, mean, raw_std = self.detector.propose(images)
        std = to_std(raw_std)
        temperature = 2.5 - 1.5 * ramp(progress, 0, 0.3)
        noise = torch.rand(pres_logit.shape).logit(1e-6).to(images.device)
        z_pres = ((pres_logit + noise) / temperature).sigmoid()  # a relaxed Bernoulli
        z = sample(mean, std)  # z_where (scale, shift) and z_depth
        centre, size = self.detector.boxes(z)
        what_mean, what_std = gaussian(self.detector.what(self.detector.crop(images, centre, size)))
        z_what = sample(what_mean, what_std)
        sprites = self.decoder(z_what).sigmoid().unflatten(2, (4, GLIMPSE, GLIMPSE))
        colours, alpha = self.paint(sprites, z_pres, z[..., self.DEPTH.start], centre, size)

        present = pres_logit.sigmoid()  # only objects that are there pay for their latents
        kl_scale = gaussian_kl(mean[..., self.SCALE], std[..., self.SCALE], self.scale_prior, 0.1)
        kl_shift = gaussian_kl(mean[..., self.SHIFT], std[..., self.SHIFT])
        pres_prior = 0.1 * 1e-3 ** ramp(progress, 0.3, 0.6)  # objects grow dearer once they can be drawn
        kl = {
            "kl_pres": bernoulli_kl(pres_logit, pres_prior),
            "kl_where": present * (kl_scale + kl_shift),
            "kl_depth": present * gaussian_kl(mean[..., self.DEPTH], std[..., self.DEPTH]),
            "kl_what": present * gaussian_kl(what_mean, what_std),
        }
        return colours, alpha, {name: value.sum(1) for name, value in kl.items()}

    def paint(
        self, sprites: Tensor, z_pres: Tensor, z_depth: Tensor, centre: Tensor, size: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Blend sprites (B, HW, 4, 8, 8), each drawn in a window around its cell rather than on a whole canvas."""
        # Bilinear scaling is one matrix for the columns and one for the rows.
        window = CELL + 2 * self.margin
        pixels = torch.arange(window, device=sprites.device) + 0.5 - window / 2  # measured from the cell's centre
        shift = (centre - self.detector.cell_centres)[..., None]
        source = (pixels - shift) * (GLIMPSE / size[..., None]) + (GLIMPSE - 1) / 2  # where in the sprite each lies
        distance = (source[..., None] - torch.arange(GLIMPSE, device=sprites.device)).abs()
        across, down = (1 - distance).relu().unbind(2)  # (B, HW, window, 8) each

        # Where objects overlap, each is weighted by its alpha and its nearness.
        alpha = sprites[:, :, 3:] * z_pres[..., None, None, None]
        weight = alpha * (-z_depth).sigmoid()[..., None, None, None]
        layers = torch.cat([weight * alpha * sprites[:, :, :3], weight * alpha, weight], 2)  # RGB, alpha, weight
        layers = (layers.flatten(2, 3) @ across.mT).unflatten(2, (-1, GLIMPSE))
        layers = down[:, :, None] @ layers  # (B, HW, 5, window, window)
        canvas = F.fold(layers.flatten(2).mT, FRAME, window, padding=self.margin, stride=CELL)
        rgba = canvas[:, :4] / (canvas[:, 4:] + 1e-3)
        return rgba[:, :3], rgba[:, 3]


class Background(nn.Module):
    """K components, inferred one after another: z_m says where each lies, and z_c how it recolours the median frame."""

    LATENT = 8  # the length of z_m and of z_c
    WIDTH = 64  # of every hidden layer
    POOL = 4  # the networks see the frame shrunk by this factor...
    MASK = 4  # ...and draw masks with this side, which are then stretched

    def __init__(self, components: int) -> None:
        super().__init__()
        self.components = components
        latent, width, pixels = self.LATENT, self.WIDTH, (FRAME // self.POOL) ** 2
        self.image_code = mlp(3 * pixels, width, width)
        self.mask_posterior = nn.LSTMCell(width + latent, width)
        self.mask_posterior_head = nn.Linear(width, 2 * latent)
        self.mask_prior = nn.LSTMCell(latent, width)
        self.mask_prior_head = nn.Linear(width, 2 * latent)
        self.mask_decoder = mlp(latent, width, self.MASK**2)
        self.colour_posterior = mlp((3 + 1) * pixels, width, 2 * latent)  # from the frame and the component's mask
        self.colour_prior = mlp(latent, width, 2 * latent)
        self.colour_decoder = mlp(latent, width, 3 * (3 + 1))  # an affine map of RGB

    def forward(self, images: Tensor, median: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns ln pi (B, K, 64, 64), the components' colours (B, K, 3, 64, 64) and the KL (B,)."""
        small = F.avg_pool2d(images - median, self.POOL).flatten(1) * 4  # scaled to about unit spread
        code = self.image_code(small)

        # Masks: q(z_m_k | z_m_<k, x) against p(z_m_k | z_m_<k).
        z = images.new_zeros(len(images), self.LATENT)
        kl = images.new_zeros(len(images))
        posterior_state = prior_state = None
        latents = []
        for _ in range(self.components):
            posterior_state = self.mask_posterior(torch.cat([code, z], 1), posterior_state)
            prior_state = self.mask_prior(z, prior_state)
            posterior = gaussian(self.mask_posterior_head(posterior_state[0]))
            prior = gaussian(self.mask_prior_head(prior_state[0]))
            kl = kl + gaussian_kl(*posterior, *prior)
            z = sample(*posterior)
            latents.append(z)
        z_m = torch.stack(latents, 1)  # (B, K, latent)
        logits = self.mask_decoder(z_m).unflatten(2, (self.MASK, self.MASK))
        log_pi = stick_breaking(F.interpolate(logits, size=FRAME, mode="bilinear"))

        # Colours: q(z_c_k | z_m_k, x) against p(z_c_k | z_m_k).
        masks = F.avg_pool2d(log_pi.clamp(min=-5), self.POOL).flatten(2) / 5
        seen = torch.cat([small[:, None].expand(-1, self.components, -1), masks], 2)
        posterior = gaussian(self.colour_posterior(seen))
        prior = gaussian(self.colour_prior(z_m))
        kl = kl + gaussian_kl(*posterior, *prior).sum(1)
        tint = 0.1 * self.colour_decoder(sample(*posterior)).unflatten(2, (3, 3 + 1))
        change = tint[..., :3] @ median.flatten(1) + tint[..., 3:]
        return log_pi, median + change.unflatten(3, (FRAME, FRAME)), kl


def stick_breaking(logits: Tensor) -> Tensor:
    """Logits (B, K, ...) -> ln pi. Each component takes its share of what is left, and the last takes the rest."""
    zero = torch.zeros_like(logits[:, :1])
    log_share = torch.cat([F.logsigmoid(logits[:, :-1]), zero], 1)
    log_left = torch.cat([zero, F.logsigmoid(-logits[:, :-1]).cumsum(1)], 1)
    return log_share + log_left


class Space(nn.Module):
    """p(x | z) = alpha p(x | z_fg) + (1 - alpha) sum_k pi_k p(x | z_bg_k), pixel by pixel."""

    median: Tensor

    def __init__(self, args: Args, median: Tensor) -> None:
        super().__init__()
        self.sigma = args.sigma
        self.foreground = Foreground(args.object_size, relative=args.background_components > 0)
        self.background = Background(args.background_components) if args.background_components else None
        self.register_buffer("median", median)  # (3, 64, 64)

    def forward(self, images: Tensor, progress: float) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the ELBO per frame and its terms. `progress`, from 0 to 1, drives the annealing."""
        colours, alpha, kl = self.foreground(images, progress)
        sigma = images.new_full((len(images), 1, 1), self.sigma)
        if self.background is None:
            behind = pixel_log_likelihood(images, self.median, sigma)
        else:
            light = images.amax(1).mean((1, 2), keepdim=True) / (self.median.amax(0).mean() + 1e-6)
            sigma = sigma * light.clamp(0.25, 1)  # in a dark frame, a faint difference counts for as much
            log_pi, components, kl["kl_background"] = self.background(images, self.median)
            behind = (log_pi + pixel_log_likelihood(images[:, None], components, sigma[:, None])).logsumexp(1)
        if progress < 0.15:  # let the foreground learn to draw before it must compete, or a whole kind can go missing
            alpha = torch.full_like(alpha, 0.1)
        front = pixel_log_likelihood(images, colours, 1.5 * sigma)
        log_likelihood = torch.logaddexp((alpha + 1e-5).log() + front, (1 - alpha + 1e-5).log() + behind).sum((1, 2))
        terms = {name: value.mean() for name, value in (kl | {"log_likelihood": log_likelihood}).items()}
        return terms["log_likelihood"] - sum(terms[name] for name in kl), terms


# --------------------------------------------------------------------------------------------------- Categories (Eq. 2)


@torch.no_grad()
def find_objects(detector: Detector, frames: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """D_tau of Section 3.1: the corners (n, 4), glimpse (n, 192) and appearance (n, 192) of every object found."""
    found = []
    for images in map(to_images, torch.from_numpy(frames).split(250)):
        present, centre, size, glimpse = detector(images)
        corners = torch.cat([centre - size / 2, centre + size / 2], 2)
        found.append([x[present] for x in (corners, glimpse, detector.appearance(images, glimpse))])
    corners, glimpses, appearances = map(torch.cat, zip(*found, strict=True))
    return corners, glimpses, appearances


def cluster(detector: Detector, frames: np.ndarray, args: Args) -> Record:
    """Fit Eq. 2 to the objects in these frames and store it in `detector.category`. Returns what was found."""
    corners, _, objects = (x.numpy() for x in find_objects(detector, frames))
    if detector.relative:
        objects = even_out(objects, corners, args.seed)
    pca = IncrementalPCA(args.pca_components, batch_size=4096).fit(objects)
    points = pca.transform(objects)
    fits = {c: KMeans(c, n_init=10, random_state=args.seed).fit(points) for c in counts_to_try(objects, args)}
    silhouettes = {c: silhouette(points, fit) for c, fit in fits.items()}
    count = max(silhouettes, key=lambda c: silhouettes[c])

    # The nearest centre m to P(x - mean) is the one with the largest m.P(x - mean) - |m|^2 / 2, which is linear in x.
    centres = fits[count].cluster_centers_
    weight = centres @ pca.components_
    bias = -weight @ pca.mean_ - (centres**2).sum(1) / 2
    detector.category = nn.Linear(GLIMPSE_LENGTH, count)
    detector.category.weight.data = torch.tensor(weight).float()
    detector.category.bias.data = torch.tensor(bias).float()
    return {"num_categories": count, "silhouettes": silhouettes, "boxes_per_frame": len(objects) / len(frames)}


def even_out(objects: np.ndarray, corners: np.ndarray, seed: int) -> np.ndarray:
    """Resample so that no cell counts for more than a typical one. Else a status bar takes several categories."""
    centre = (corners[:, :2] + corners[:, 2:]) / 2
    column, row = (centre // CELL).clip(0, GRID - 1).astype(int).T
    cell = GRID * row + column
    fired = np.bincount(cell)
    weight = 1 / np.maximum(fired[cell], np.median(fired[fired > 0]))
    return np.random.default_rng(seed).choice(objects, len(objects), p=weight / weight.sum())


def silhouette(points: np.ndarray, fit: KMeans) -> float:
    """How well the clusters stand apart, from -1 to 1; 0 where that is undefined."""
    if fit.n_clusters in (1, len(points)):
        return 0.0
    return float(silhouette_score(points, fit.labels_, sample_size=5000, random_state=0))


# ------------------------------------------------------------------------------------------------------------- Training

LOG_EVERY = 50  # gradient steps


def elbo_step(
    args: Args, model: Space, optimizer: torch.optim.Optimizer, frames: Tensor, step: int
) -> dict[str, Tensor]:
    """One gradient step on a random batch of the frames. Returns the terms of its ELBO."""
    progress = step / args.train_steps
    optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - ramp(progress, 0.7, 1))
    batch = frames[torch.randint(len(frames), (args.batch_size,))]
    elbo, terms = model(to_images(batch.to(model.median.device)), progress)
    optimizer.zero_grad()
    (-elbo).backward()
    grad_norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return terms | {"elbo": elbo, "grad_norm": grad_norm}


def train(args: Args) -> Record:
    """Train or resume the run that `parse_args` described, and write its detector. Returns its result."""
    frames, identity = prepare(args)
    earlier = earlier_run(args)
    if earlier.get("kind") == "result" and not clusters_again(args, earlier):
        print(f"{args.run_dir} is finished.")
        return earlier
    grids = np.empty(0)
    if not args.frames:
        frames, grids = collect(args.env_id or "", args.num_frames, args.seed)
    shuffled = frames[np.random.default_rng(args.seed).permutation(len(frames))[:5000]]

    # Train SPACE by its ELBO.
    torch.manual_seed(args.seed)
    median = to_images(torch.from_numpy(np.median(shuffled[:1000], 0, keepdims=True)))[0].contiguous()
    model = Space(args, median).to(pick_device(args.device))
    optimizer = torch.optim.Adam(model.parameters(), args.learning_rate, fused=True)
    with open_run(args, identity, args.train_steps, {"model": model, "optimizer": optimizer}) as run:
        while run.step < args.train_steps:
            steps = range(run.step, min(run.step + LOG_EVERY, args.train_steps))
            history = []
            for step in steps:
                terms = elbo_step(args, model, optimizer, torch.from_numpy(frames), step)
                history.append(torch.stack(list(terms.values())).detach())
            means = dict(zip(terms, torch.stack(history).mean(0).tolist(), strict=True))
            run.kept.setdefault("curve", []).append([steps.stop, round(means["elbo"], 1)])
            run.advance(steps.stop, {f"losses/{name}": mean for name, mean in means.items()})

        # Cluster what it finds. That completes the detector: only then may the truth be looked at.
        detector = model.foreground.detector.cpu()
        check_objects(args, detector, shuffled)
        return publish(run, detector, cluster(detector, shuffled, args), shuffled, grids)


# ======================================================================================================================
# Nothing below is needed to understand the method: it evaluates, keeps files and reads flags.
# ======================================================================================================================

SCRIPT = Path(__file__).stem
FORMAT = 1  # numbers the layout of every file written here
CODE = hunter_env.code_id(__file__)
SAVE_SECONDS = 20  # stopping is killing, so checkpoints are frequent

# -------------------------------------------------------------------------------------------------- Around the training


def prepare(args: Args) -> tuple[np.ndarray, Record]:
    """The frames of --frames, if any, and the run's identity: what makes it this run, beside its settings."""
    pick_device(args.device)
    if not args.frames:
        hunter_env.count_actions(args.env_id or "")
        return np.empty(0), admit(args, {"code": CODE, "game_code": hunter_env.game_code(args.env_id or "")})
    frames = read_frames(Path(args.frames), args.num_frames)
    frames_id = hashlib.sha256(frames.data).hexdigest()[:8]
    return frames, admit(args, {"code": CODE, "game_code": "v1", "frames_id": frames_id})


def may_differ(args: Args, name: str, old: Any) -> bool:
    """Whether a setting may differ from a begun run's. The frames may move, and a checkpoint may be clustered again."""
    if name in ("num_categories", "pca_components"):
        return bool(last_checkpoint(args))
    return name == "frames" and bool(old and args.frames)


def clusters_again(args: Args, earlier: Record) -> bool:
    return bool(changes(stored_args(earlier), args).keys() - {"frames"})


def count_or_auto(word: str) -> int | str:
    return word if word == "auto" else within(int, 1, 64).instance_from_str([word])


def keep_earlier_detector(folder: Path) -> None:
    """Before clustering again replaces them, copy a finished run's files into a folder named after its detector."""
    if (folder / "result.json").exists():
        kept = folder / f"earlier-{load(folder / 'result.json', 'result')['detector_id']}"
        kept.mkdir(exist_ok=True)
        for name in ("detector.pt", "boxes.png", "categories.png"):
            if (folder / name).exists():
                shutil.copy(folder / name, kept)
        (folder / "result.json").replace(kept / "result.json")
        print(f"The earlier detector is kept in {kept}.")


def check_objects(args: Args, detector: Detector, frames: np.ndarray) -> None:
    """Refuse a detector that fires everywhere or nowhere. It leaves its picture, which shows why."""
    count = len(find_objects(detector, frames)[0])
    if count > 0.95 * GRID * GRID * len(frames):
        problem = "nearly every cell fires: raise --sigma, or let --background-components 3 explain a changing ground"
    elif count < max(0.01 * len(frames), 20, args.pca_components):
        problem = "almost no cell fires: lower --sigma, raise --train-steps, or check --object-size and what moves"
    else:
        return
    picture = Path(args.run_dir, "boxes-refused.png")
    draw_boxes(detector, frames).save(picture)
    raise SystemExit(f"{problem}. Look at {picture}, and begin again with a new --run-dir")


def counts_to_try(objects: np.ndarray, args: Args) -> list[int]:
    """The numbers of categories that were asked for and that these objects can fill."""
    distinct = len(np.unique(objects.round(2), axis=0))
    asked = range(2, 13) if args.num_categories == "auto" else [int(args.num_categories)]
    if min(asked) > distinct:
        raise SystemExit(f"only {distinct} different objects were found: ask for fewer with --num-categories")
    return [count for count in asked if count <= distinct]


def publish(run: "Run", detector: Detector, clusters: Record, frames: np.ndarray, grids: np.ndarray) -> Record:
    """Score and name the categories where the game has a true grid. Write the pictures, detector and result."""
    args, curve = run.args, run.kept["curve"]
    names = ["unnamed"] * clusters["num_categories"]
    findings: Record = run.identity | {"eval": {}, "curve": curve[:: math.ceil(len(curve) / 50)]}
    if args.env_id and (game := hunter_env.game_for(args.env_id)).kinds:
        kinds, side = game.kinds, game.tile
        unseen, unseen_grids = collect(args.env_id, max(1000, args.num_frames // 5), hunter_env.evaluation_seed(0))
        discovery, names = score(label_tiles(detector, unseen, side), unseen_grids, kinds, len(names))
        print(json.dumps(discovery, indent=1))
        counts = {kind: float((grids == k).sum() / len(grids)) for k, kind in enumerate(kinds) if len(grids)}
        findings["discovery"] = discovery | {"objects_per_frame": counts}  # Table 5
    keep_earlier_detector(run.folder)
    draw_boxes(detector, frames).save(run.folder / "boxes.png")
    draw_categories(detector, frames, names).save(run.folder / "categories.png")
    findings |= {"clusters": clusters | {"names": names}, "detector_id": write_detector(detector, names, args)}
    return write_result(run.folder, args, args.train_steps, run.seconds, findings)


def write_detector(detector: Detector, names: list[str], args: Args) -> str:
    """Write detector.pt, and return the hash of its weights."""
    path, weights = Path(args.run_dir, "detector.pt"), dict(detector.state_dict())
    settings = {name: x for name in asdict(Settings()) if (x := getattr(args, name)) not in (None, "")}
    contents: Record = {
        "code": CODE,
        "id": hunter_env.fingerprint({name: tensor.tolist() for name, tensor in weights.items()}),
        "command": f"python {SCRIPT}.py " + " ".join(shlex.join([flag(name), str(x)]) for name, x in settings.items()),
        "game": args.env_id and hunter_env.game_of(args.env_id),
        "names": names,
        "relative": detector.relative,
        "weights": weights,
    }
    store(path, "detector", args, contents)
    print(f"Wrote {path}, with {len(names)} categories. Look at boxes.png and categories.png beside it.")
    return contents["id"]


# --------------------------------------------------------------------------------------------------------------- Frames

RUNS_PICTURES = ("boxes.png", "boxes-refused.png", "categories.png", "model.png")


def collect(env_id: str, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Frames of random play (count, 64, 64, 3), and their true grids, which are empty for a game without any."""
    num_envs = max(1, min(count // 100, 250 if hunter_env.is_hunter(env_id) else 8))
    policy = hunter_env.random_policy(hunter_env.count_actions(env_id), seed)
    print(f"Collecting {count:,} frames of {env_id}", flush=True)
    frames, grids = np.empty((count, *hunter_env.FRAME_SHAPE), np.uint8), []
    with contextlib.closing(hunter_env.make_envs(env_id, num_envs, seed)) as envs:
        seen, info = envs.reset(seed=seed)
        for first in tqdm(range(0, count, num_envs), "Frames", disable=None, leave=False, unit_scale=num_envs):
            frames[first : first + num_envs] = seen[: count - first]
            grids.extend(info.get("grid", ()))
            seen, *_, info = envs.step(policy(seen))
    return frames, np.array(grids[:count])


def read_picture(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as file:
            picture = ImageOps.exif_transpose(file)
            if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
                picture = Image.fromarray((np.array(picture) >> 8).astype(np.uint8))
            return flatten_alpha(np.array(picture.convert("RGBA")), str(path))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise SystemExit(f"cannot read the picture {path} ({error}): repair it or move it away") from None


def flatten_alpha(pixels: np.ndarray, source: str) -> np.ndarray:
    """(H, W, 1, 3 or 4) uint8 -> a frame. What is transparent becomes black."""
    if pixels.shape[2] == 4:
        if not pixels[..., 3].any():
            raise SystemExit(f"{source} is wholly transparent: if its alpha channel means nothing, save it as RGB")
        pixels = (pixels[..., :3] * (pixels[..., 3:] / 255)).round().astype(np.uint8)
    return hunter_env.to_frame(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))


def spread(things: Any, limit: int) -> list[Any]:
    """`limit` of the things, evenly spread, or all if there are no more."""
    count = min(limit, len(things))
    return [things[i * len(things) // count] for i in range(count)]


def files_below(folder: Path) -> list[Path]:
    """Without hidden files, and without the pictures that this project's runs and reports drew."""
    files, visited = [], set()
    for place, folders, names in os.walk(folder, followlinks=True):
        if Path(place).resolve() in visited:  # a link that leads back
            folders.clear()
            continue
        visited.add(Path(place).resolve())
        folders[:] = sorted(name for name in folders if name[0] != ".")
        is_run = {"checkpoint.pt", "result.json"} & {*names}
        is_report = {"report.md", "runs.csv"} <= {*names}
        for name in names:
            is_ours = name in RUNS_PICTURES if is_run else is_report and name.endswith(".png")
            if name[0] != "." and not is_ours:
                files.append(Path(place, name))
    return sorted(files)


def read_array(path: Path, limit: int) -> np.ndarray:
    try:
        array = np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except ValueError as error:
        raise SystemExit(f"{path} is not a whole .npy file of numbers ({error})") from None
    shape, channels = array.shape, (1, 3, 4)
    if array.ndim == 3 and shape[2] not in channels and shape[0] not in channels:
        array = array[..., None]  # grey
    elif array.ndim == 4 and shape[1] in channels and shape[3] not in channels:
        array = array.transpose(0, 2, 3, 1)
    elif array.ndim != 4 or shape[3] not in channels or shape[1] in channels:
        raise SystemExit(f"{path} has shape {shape}, which is not clearly many frames: save them as (N, H, W, 3)")
    if array.dtype.kind not in "uif" or not array.size:
        raise SystemExit(f"{path} holds {array.size} values of type {array.dtype}: save frames as uint8, 0 to 255")
    chosen = spread(array, limit)  # views, which are read one at a time
    low, high = np.min([x.min() for x in chosen]), np.max([x.max() for x in chosen])
    scale = 255 if array.dtype.kind == "f" and high <= 1 else 1
    if not 0 <= low <= high <= 255 or (scale == 1 and array.dtype.kind == "f" and any((x % 1).any() for x in chosen)):
        raise SystemExit(
            f"the scale of {path} is unclear (values from {low} to {high}): save uint8, or floats in [0, 1]"
        )
    progress = tqdm(chosen, "Frames", disable=None, leave=False)
    return np.stack([flatten_alpha(np.rint(x * float(scale)).astype(np.uint8), f"a frame of {path}") for x in progress])


def read_frames(path: Path, limit: int) -> np.ndarray:
    """At most `limit` frames, evenly spread, from an .npy file or from the pictures in and below a folder."""
    if path.is_dir():
        files = files_below(path)
        pictures = [x for x in files if x.suffix.lower() in (".png", ".jpg", ".jpeg", ".bmp", ".webp") and x.is_file()]
        if arrays := [x for x in files if x.suffix.lower() == ".npy"]:
            raise SystemExit(f"{path} holds {arrays[0].name}: give --frames that file, or a folder of pictures alone")
        if not pictures:
            raise SystemExit(f"{path} holds no PNG or JPEG pictures")
        strays = sum(x.is_file() for x in files) - len(pictures)
        print(f"Found {len(pictures):,} pictures; ignoring {strays} other files.")
        frames = np.stack(
            [read_picture(x) for x in tqdm(spread(pictures, limit), "Pictures", disable=None, leave=False)]
        )
    elif path.suffix.lower() == ".npy" and path.exists():
        frames = read_array(path, limit)
    else:
        problem = "is neither a folder of pictures nor an .npy file" if path.exists() else "does not exist"
        raise SystemExit(f"--frames {path} {problem}")
    if all((frame == frames[0]).all() for frame in frames):
        raise SystemExit(f"--frames {path} holds one picture, or copies of it: objects are found by how frames differ")
    return frames


# -------------------------------------------------------------------------------------------------- Scores and pictures


@torch.no_grad()
def label_tiles(detector: Detector, frames: np.ndarray, side: int) -> np.ndarray:
    """(N, rows, columns): the category on each of the game's tiles, which are `side` pixels wide."""
    labels = [label_cells(detector, to_images(chunk), side) for chunk in torch.from_numpy(frames).split(250)]
    return torch.cat(labels).view(-1, FRAME // side, FRAME // side).numpy()


def score(
    labels: np.ndarray, truth: np.ndarray, kinds: tuple[str, ...], count: int
) -> tuple[dict[str, Any], list[str]]:
    """Compare categories with the true kinds, tile by tile. Also names each category after its commonest kind."""
    anywhere = np.bincount(labels.ravel(), minlength=1 + count)
    labels = labels[:, : truth.shape[1], : truth.shape[2]]  # Crafter's inventory has no truth
    table = np.zeros((1 + count, len(kinds)), np.int64)
    np.add.at(table, (labels, truth), 1)
    nothing = kinds.index("grass") if "grass" in kinds else 0  # the kind that is no object
    matched = np.array([nothing, *table[1:].argmax(1)])
    found, present = labels > 0, table.sum(0)
    discovery = {
        "frames": len(truth),
        "cell_accuracy": float((matched[labels] == truth).mean()),
        "precision": float((found & (truth != nothing)).sum() / max(1, found.sum())),
        "recall": {kinds[k]: float(table[1:, k].sum() / present[k]) for k in range(1, len(kinds)) if present[k]},
        "ari": float(adjusted_rand_score(truth[found], labels[found])),
        "ami": float(adjusted_mutual_info_score(truth[found], labels[found])),
    }
    on_grid = 2 * table.sum(1) > anywhere
    return discovery, [kinds[matched[c]] if on_grid[c] else "unnamed" for c in range(1, 1 + count)]


def colour(category: int) -> str:
    return f"hsl({round(137.5 * category) % 360}, 100%, {(50, 75)[category // 4 % 2]}%)"


def draw_boxes(detector: Detector, frames: np.ndarray) -> Image.Image:
    """Fig. 10: twelve frames with each object boxed in its category's colour."""
    frames, sheet = frames[:12], Image.new("RGB", (4 * 260 - 4, 3 * 260 - 4), "white")
    for i, frame in enumerate(frames):
        corners, _, appearances = find_objects(detector, frame[None])
        picture = Image.fromarray(frame.repeat(4, 0).repeat(4, 1))
        for box, c in zip((4 * corners).tolist(), detector.category(appearances).argmax(1).tolist(), strict=True):
            ImageDraw.Draw(picture).rectangle(box, outline=colour(c), width=2)
        sheet.paste(picture, (i % 4 * 260, i // 4 * 260))
    return sheet


def draw_categories(detector: Detector, frames: np.ndarray, names: list[str]) -> Image.Image:
    """Fig. 9: a row of glimpses for each category, with its number, name and count per frame."""
    frames, sheet = frames[:1000], Image.new("RGB", (170 + 20 * 44, 44 * len(names)), "white")
    _, glimpses, appearances = find_objects(detector, frames)
    categories, pen = detector.category(appearances).argmax(1), ImageDraw.Draw(sheet)
    for c, name in enumerate(names):
        pixels = (255 * glimpses[categories == c]).round().byte()
        members = pixels.view(-1, 3, GLIMPSE, GLIMPSE).permute(0, 2, 3, 1).numpy()
        pen.rectangle((0, 44 * c + 2, 14, 44 * c + 41), fill=colour(c))
        pen.text((22, 44 * c + 5), f"{c + 1}  {name}\n{len(members) / len(frames):.2f} a frame", "black", font_size=14)
        for i, member in enumerate(members[:: max(1, len(members) // 20)][:20]):
            sheet.paste(Image.fromarray(member.repeat(5, 0).repeat(5, 1)), (170 + 44 * i, 44 * c + 2))
    return sheet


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
    return load(result, "result") if result.exists() else last_checkpoint(args)


def last_checkpoint(args: Args) -> Record:
    path = Path(args.run_dir, "checkpoint.pt")
    checkpoint = load(path, "checkpoint") if path.exists() else {}
    return checkpoint if checkpoint.get("step") else {}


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
    if kept := changes(args, today):
        hunter_env.warn(f"{args.run_dir} keeps its {', '.join(f'{flag(name)} {x}' for name, x in kept.items())}.")
    return args


def parse_args(argv: list[str] | None = None) -> Args:
    """Flags override the game's preset."""
    words = sys.argv[1:] if argv is None else argv
    given = peek(words)
    env_id = given.env_id or (None if given.frames else "Hunter-Z4C4-v0")
    base = Args(env_id=env_id, **PRESETS.get(hunter_env.game_of(env_id or ""), PRESETS["other"]))
    args = read_flags(words, base)
    args.run_dir = args.run_dir or default_folder(args, base, env_id or "frames", SCRIPT, args.seed)
    return over_begun_run(words, args)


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
