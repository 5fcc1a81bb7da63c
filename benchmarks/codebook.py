"""Train the codebooks of quant/fitting/grid_levels.py on Gaussian rows: Lloyd's algorithm around the scale search."""

import argparse

import torch

from comfyui_quench.quant.fitting.grid_levels import TOP, grid_for, look_up


def improved(table, groups):
    """The relative error of `table`, and the levels that are best for the scales and codes that it gets."""
    grid = grid_for(tuple(table.tolist()), groups.device)
    choice = grid.costs(groups).argmin(1, keepdim=True)
    places, scale = grid.place(groups, grid.start(choice)), look_up(grid.scales, choice).expand_as(groups)
    codes = look_up(grid.codes, places).flatten()
    levels = codes.bincount((groups * scale).flatten()) / codes.bincount(scale.square().flatten())
    return ((look_up(grid.values, places) - groups).norm() / groups.norm()).item(), levels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, choices=(3, 4), default=4)
    parser.add_argument("--starts", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=150)
    args = parser.parse_args()
    torch.manual_seed(0)
    rows, count = torch.randn(2, 384, 3072), 2**args.bits
    trained_on, held_out = (rows * (TOP / rows.abs().amax(2, keepdim=True))).view(2, -1, 16)
    for _ in range(args.starts):
        table = torch.special.ndtri((torch.arange(count) + 0.75 + torch.rand(count)) / (count + 1.5))
        for _ in range(args.rounds):
            table = improved(table / table.abs().max(), trained_on)[1]
        table /= table.abs().max()
        print(f"{improved(table, held_out)[0]:.3%}", tuple(round(level, 3) for level in table.tolist()), flush=True)


if __name__ == "__main__":
    main()
