"""What fit_image.py and fit_sdf.py share: their options, their layers and the training loop."""

import argparse
from itertools import pairwise
from pathlib import Path

import torch
from rich.progress import MofNCompleteColumn, Progress

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # on the CPU, a fused function runs through NumPy


def read_options(description, picture):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=1000 if DEVICE == "cuda" else 300)
    parser.add_argument("--batch", type=int, default=1 << 16 if DEVICE == "cuda" else 1 << 10)
    parser.add_argument("--eager", action="store_true", help="run the same function unfused")
    parser.add_argument("--output", type=Path, default=Path(picture))
    return parser.parse_args()


def new_layers(widths):
    """A weight and a bias for each layer, in fp32. Autocast rounds them for the matmuls."""
    torch.manual_seed(0)
    return [tuple(torch.nn.Linear(k, n, device=DEVICE).parameters()) for k, n in pairwise(widths)]


def in_bf16():
    return torch.autocast(DEVICE, torch.bfloat16)


def train(layers, loss_of_a_batch, steps):
    """Returns each step's loss."""
    optimizer = torch.optim.Adam([each for layer in layers for each in layer], lr=5e-3)
    schedule, losses = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps), []
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        task = progress.add_task("compiling", total=steps)
        for _ in range(steps):
            loss = loss_of_a_batch()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
            progress.update(task, advance=1, description=f"loss {losses[-1]:.5f}")
    return losses


def grid(size):
    """The points of a square picture, from -1 to 1."""
    steps = torch.linspace(-1, 1, size, device=DEVICE)
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1)


def save_picture(path, wanted, got, losses, draw):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.5), layout="constrained")
    *pictures, curve = figure.subplots(1, 3)
    for axes, title, values in zip(pictures, ("wanted", "learnt"), (wanted, got), strict=True):
        draw(axes, values.float().cpu().numpy())
        axes.set(title=title, xticks=[], yticks=[], aspect="equal")
    curve.semilogy(losses)
    curve.set(title="loss", xlabel="step")
    figure.savefig(path, dpi=120)
    print(f"The last loss is {losses[-1]:.5f}. The picture is in {path}")
