"""Trains a small network to draw a generated picture, from the coordinates of its pixels."""

import torch
from torch.nn import functional as F
from training import DEVICE, grid, in_bf16, new_layers, read_options, save_picture, train

import gemmweave as gw

FREQUENCIES = 6


def picture(points):
    """A colour at each point: a spiral of rings."""
    radius, angle = points.norm(dim=-1, keepdim=True), torch.atan2(points[..., :1], points[..., 1:])
    phases = torch.tensor([0.0, 2.0, 4.0], device=points.device)
    return 0.5 + 0.5 * torch.sin(14 * radius + 3 * angle + phases) * torch.cos(4 * radius * phases).abs()


def network(points, layers):
    waves = [wave(points * 2.0**power) for power in range(FREQUENCIES) for wave in (torch.sin, torch.cos)]
    h = torch.cat(waves, dim=-1)
    for layer in layers[:-1]:
        h = F.relu(F.linear(h, *layer))
    return torch.sigmoid(F.linear(h, *layers[-1]))


def fit(function, steps, batch):
    layers = new_layers([4 * FREQUENCIES, 64, 64, 64, 3])

    def loss_of_a_batch():
        points = 2 * torch.rand(batch, 2, device=DEVICE) - 1
        with in_bf16():
            colours = function(points, layers)
        return F.mse_loss(colours.float(), picture(points))

    return layers, train(layers, loss_of_a_batch, steps)


if __name__ == "__main__":
    options = read_options(__doc__, "image.png")
    function = network if options.eager else gw.fuse(network)
    layers, losses = fit(function, options.steps, options.batch)
    with torch.no_grad(), in_bf16():
        learnt = function(grid(256), layers)
    save_picture(options.output, picture(grid(256)), learnt, losses, lambda axes, values: axes.imshow(values))
