"""scikit-learn's 8x8 handwritten digits, and the two networks of a conditional GAN for them.

An image is a row of 64 pixels, from -1 (paper) to 1 (ink). All of this is plain PyTorch.
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

CLASSES = 10
PIXELS = 64
NOISE = 16
WIDTH = 256


def load() -> tuple[Tensor, Tensor]:
    """Return all 1,797 images and their labels. They ship with scikit-learn."""
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images, dtype=torch.float32) / 8 - 1, torch.tensor(labels)


def legibility(samples: Tensor, labels: Tensor) -> float:
    """Return the share of samples whose nearest real image shows the digit that was asked for."""
    real, real_labels = load()
    nearest = torch.cdist(samples, real).argmin(dim=1)
    return (real_labels[nearest] == labels).float().mean().item()


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    """Build a network with two hidden layers."""
    return nn.Sequential(
        nn.Linear(inputs, WIDTH),
        nn.LeakyReLU(0.2),
        nn.Linear(WIDTH, WIDTH),
        nn.LeakyReLU(0.2),
        nn.Linear(WIDTH, outputs),
    )


class Generator(nn.Module):
    """Draws one image of each digit that it is given, from fresh noise."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = mlp(NOISE + CLASSES, PIXELS)

    def forward(self, labels: Tensor) -> Tensor:
        noise = torch.randn(len(labels), NOISE, device=labels.device)
        wanted = nn.functional.one_hot(labels, CLASSES)
        return self.layers(torch.cat([noise, wanted], dim=1)).tanh()


class Discriminator(nn.Module):
    """Gives each image a logit: high if it looks like a real example of its label."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = mlp(PIXELS, CLASSES)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.layers(images).gather(1, labels[:, None]).squeeze(1)
