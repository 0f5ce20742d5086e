"""Trains a signed distance field from points on a curve and their normals.

Away from the curve it has only the eikonal loss, which asks for a gradient of length 1. That loss depends on the
network's derivative, so its own gradient is a second derivative.
"""

import torch
from torch.nn import functional as F
from training import DEVICE, grid, in_bf16, new_layers, read_options, save_picture, train

import gemmweave as gw


def curve(angles):
    """Points on a flower of five petals, and the outward normal at each."""
    radius, slope = 0.55 + 0.12 * torch.cos(5 * angles), -0.6 * torch.sin(5 * angles)
    outward, along = (
        torch.stack([torch.cos(angles + turn), torch.sin(angles + turn)], -1) for turn in (0, torch.pi / 2)
    )
    return radius[:, None] * outward, F.normalize(radius[:, None] * outward - slope[:, None] * along, dim=-1)


def true_distance(points):
    on_curve, normals = curve(torch.linspace(0, 2 * torch.pi, 1000, device=DEVICE))
    distance, nearest = torch.cdist(points, on_curve).min(dim=-1)
    return distance * ((points - on_curve[nearest]) * normals[nearest]).sum(-1).sign()


def network(points, layers):
    h = points * 4
    for layer in layers[:-1]:
        h = F.softplus(F.linear(h, *layer), beta=10)
    return F.linear(h, *layers[-1]).float()


def fit(function, steps, batch):
    layers, half = new_layers([2, 64, 64, 64, 1]), batch // 2

    def loss_of_a_batch():
        on_curve, normals = curve(2 * torch.pi * torch.rand(half, device=DEVICE))
        points = torch.cat([on_curve, 2 * torch.rand(half, 2, device=DEVICE) - 1]).requires_grad_()
        with in_bf16():
            distance = function(points, layers)
        (slope,) = torch.autograd.grad(distance.sum(), points, create_graph=True)
        eikonal = (slope.norm(dim=-1) - 1).square().mean()
        return 10 * distance[:half].square().mean() + F.mse_loss(slope[:half], normals) + 0.2 * eikonal

    return layers, train(layers, loss_of_a_batch, steps)


def draw(axes, distance):
    axes.contourf(distance, levels=torch.linspace(-0.9, 0.9, 19), cmap="RdBu", extend="both")
    axes.contour(distance, levels=[0], colors="black")


if __name__ == "__main__":
    options = read_options(__doc__, "sdf.png")
    function = network if options.eager else gw.fuse(network)
    layers, losses = fit(function, options.steps, options.batch)
    with torch.no_grad(), in_bf16():
        learnt = function(grid(128), layers)[..., 0]
    save_picture(options.output, true_distance(grid(128)), learnt, losses, draw)
