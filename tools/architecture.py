"""Draws docs/images/architecture.png, with a real frame and what the shipped agent makes of it."""

import sys
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
import hunter_env  # noqa: E402
import ocarl_ppo  # noqa: E402

COLOURS = {"background": "#e8e8e8", "zombie": "#7fcdb5", "hunter": "#8cc4e8", "cow": "#f3c969", "wall": "#a8a8a8"}
TOP, BOTTOM = 3.55, 1.15  # the heights of the detector's row and of the agent's


def box(axes: Axes, x: float, y: float, text: str, width: float, height: float = 0.9, colour: str = "white") -> None:
    corner = x - width / 2, y - height / 2
    axes.add_patch(FancyBboxPatch(corner, width, height, boxstyle="round,pad=0.03", fc=colour, ec="0.3"))
    axes.text(x, y, text, ha="center", va="center")


def arrow(axes: Axes, *points: tuple[float, float], style: str = "-") -> None:
    axes.plot(*zip(*points[:-1], strict=True), color="0.3", linestyle=style, linewidth=1)
    look = {"arrowstyle": "-|>", "color": "0.3", "linestyle": style, "shrinkA": 0}
    axes.annotate("", points[-1], points[-2], arrowprops=look)


def picture(axes: Axes, x: float, y: float, pixels: np.ndarray, title: str) -> None:
    axes.imshow(pixels, extent=(x - 0.7, x + 0.7, y - 0.7, y + 0.7), interpolation="nearest")
    axes.text(x, y + 0.78, title, ha="center")


def main() -> None:
    agent = ocarl_ppo.load_agent(ocarl_ppo.WEIGHTS / "ocarl_ppo-agent.pt")
    frames = hunter_env.make_envs("Hunter-Z4C4-v0", 1).reset(seed=3)[0]
    category = agent.view(frames)["category"].reshape(8, 8)
    figure = Figure((12, 4.7))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()

    picture(axes, 0.85, TOP, frames[0], "frame")
    box(axes, 2.9, TOP, "frozen detector\nSPACE, then clusters\n(Eq. 1, 2)", 1.8, colour="#f4f4f4")
    palette = ListedColormap([COLOURS[name] for name in agent.names])
    picture(axes, 5.1, TOP, palette(category), "a category for each cell")
    arrow(axes, (1.55, TOP), (1.97, TOP))
    arrow(axes, (3.83, TOP), (4.4, TOP))

    box(axes, 2.0, BOTTOM, "encoder", 1.0)
    box(axes, 3.6, BOTTOM, "Z: a vector\nfor each cell", 1.2)
    box(axes, 3.6, 2.35, "OCAP: predict it (Eq. 3)", 2.0, 0.45, "#fbe3d0")
    box(axes, 5.6, BOTTOM, "self-attention\nbetween cells\n(Eq. 4)", 1.4)
    arrow(axes, (0.85, TOP - 0.7), (0.85, BOTTOM), (1.47, BOTTOM))
    arrow(axes, (2.53, BOTTOM), (2.97, BOTTOM))
    arrow(axes, (4.23, BOTTOM), (4.87, BOTTOM))
    arrow(axes, (3.6, BOTTOM + 0.48), (3.6, 2.1))
    arrow(axes, (5.1, TOP - 0.7), (5.1, 2.35), (4.63, 2.35), style="--")

    box(axes, 7.75, BOTTOM + 0.33, "", 1.9, 2.65, "#fbe3d0")
    axes.text(7.75, 2.5, "OCMR: a network for\neach category (Eq. 5)", ha="center", va="center")
    for row, (name, colour) in enumerate(COLOURS.items()):
        box(axes, 7.75, 1.95 - 0.38 * row, name, 1.4, 0.25, colour)
    arrow(axes, (6.33, BOTTOM), (6.77, BOTTOM))
    arrow(axes, (5.8, TOP), (7.75, TOP), (7.75, 2.84), style="--")
    axes.text(6.8, TOP + 0.08, "picks the cell's network", ha="center")

    box(axes, 9.75, BOTTOM, "maximum\nover cells\n(Eq. 6)", 1.1)
    box(axes, 11.3, BOTTOM, "action\nand value\n(PPO)", 1.1)
    arrow(axes, (8.73, BOTTOM), (9.17, BOTTOM))
    arrow(axes, (10.33, BOTTOM), (10.72, BOTTOM))
    axes.set(xlim=(0, 12), ylim=(0, 4.7))
    figure.savefig(ROOT / "docs/images/architecture.png", dpi=100)


if __name__ == "__main__":
    main()
