"""Draws the result of a GAN run: samples beside real digits, above the gradient norms."""

import math
from pathlib import Path
from typing import NamedTuple

import digits
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from torch import Tensor

ROWS = 8


class Update(NamedTuple):
    """One window of one network: its gradient norm before clipping, and whether it was applied."""

    norm: float
    applied: bool


def save(path: Path, title: str, samples: Tensor, labels: Tensor, histories: dict[str, list[Update]]) -> None:
    """Write the picture. It takes ROWS samples of each digit, and plots each history by name."""
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    figure.suptitle(title)
    layout = [["generated", "real"], *([name, name] for name in histories)]
    axes = figure.subplot_mosaic(layout, height_ratios=[3] + [1] * len(histories))
    draw_digits(axes["generated"], "Generated", samples, labels)
    draw_digits(axes["real"], "Real", *digits.load())
    for name, history in histories.items():
        draw_norms(axes[name], name, history)
    figure.supxlabel("step", size="medium")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def draw_digits(axes: Axes, title: str, images: Tensor, labels: Tensor) -> None:
    """Show the first ROWS images of each digit, one column per digit."""
    tiles = torch.nn.functional.pad(images.view(-1, 8, 8), (1, 1, 1, 1), value=-1)
    columns = [tiles[labels == digit][:ROWS].flatten(0, 1) for digit in range(digits.CLASSES)]
    axes.imshow(torch.cat(columns, dim=1).numpy(), cmap="gray_r", vmin=-1, vmax=1)
    axes.set(title=title, xticks=[], yticks=[])


def draw_norms(axes: Axes, name: str, history: list[Update]) -> None:
    """Plot the norms. A skipped update gets a cross, or a line if its norm is not finite."""
    axes.plot([update.norm for update in history], linewidth=0.7)
    skipped = {step: update.norm for step, update in enumerate(history) if not update.applied}
    axes.plot(list(skipped), list(skipped.values()), "rx", label=f"{len(skipped)} skipped")
    for step, norm in skipped.items():
        if not math.isfinite(norm):
            axes.axvline(step, color="red", linewidth=0.7)
    axes.set(ylabel=f"{name}\ngradient norm", yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.legend()
