"""The block Hadamard rotation of the SDNQ format. It is symmetric and its own inverse."""

from __future__ import annotations

import functools

import torch


@functools.cache
def hadamard_matrix(size: int, device: torch.device, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A Kronecker power of a 4x4 seed when `size` is a power of 4, else of the 2x2 seed.

    A negative size means the 2x2 seed whatever the size, as sdnq 0.1.9 wrote it.
    """
    by_fours = size > 0 and size.bit_length() % 2 == 1
    with torch.inference_mode(False), torch.device("cpu"):  # it is cached, and may later meet autograd
        seed = 1 - 2 * torch.eye(4).flip(0) if by_fours else torch.tensor([[1.0, 1.0], [1.0, -1.0]])
        matrix = seed
        while len(matrix) < abs(size):
            matrix = torch.kron(matrix, seed)
        return (matrix * abs(size) ** -0.5).to(device, dtype)


def rotate(x: torch.Tensor, size: int) -> torch.Tensor:
    """Rotate each run of `size` entries along the last dimension, in fp32. Size 0 returns `x`."""
    if not size:
        return x
    return (x.reshape(-1, abs(size)).float() @ hadamard_matrix(size, x.device)).view(x.shape)
