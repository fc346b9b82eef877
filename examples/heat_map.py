"""Draws each layer's gradient norm at each step."""

from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure


def save(path: Path, history: list[dict[str, float]]) -> None:
    """A norm that is not finite is red, and is written out."""
    layers = list(history[0])
    norms = torch.tensor([[step[layer] for step in history] for layer in layers])
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    cells = axes.pcolormesh(
        range(1, len(history) + 1),
        range(len(layers)),
        norms,
        norm=LogNorm(),
        cmap=colormaps["Blues"].with_extremes(bad="firebrick"),
        edgecolors="white",
    )
    for row, column in (~norms.isfinite()).nonzero().tolist():
        axes.text(column + 1, row, f"{norms[row, column]}", color="white", ha="center", va="center")
    axes.set_xticks(range(1, len(history) + 1, len(history) // 20 + 1))
    axes.set_yticks(range(len(layers)), layers)
    axes.set_xlabel("Step")
    figure.colorbar(cells, label="Gradient norm before the clip")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
