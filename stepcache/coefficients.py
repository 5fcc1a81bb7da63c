"""TeaCache's published polynomials, from the change of an indicator to the expected change of the output."""

from __future__ import annotations

import functools
import math

import numpy as np

Polynomial = tuple[float, ...]  # x^4 first

# From ali-vilab/TeaCache, fitted to FLUX.1-dev and Wan 2.1: without and with use_ret_steps.
_FLUX = (498.651651, -283.781631, 55.8554382, -3.82021401, 0.264230861)
COEFFICIENTS: dict[str, tuple[Polynomial, Polynomial]] = {
    "flux": (_FLUX, _FLUX),
    "wan_t2v_1.3b": (
        (2396.76752, -1311.10545, 201.331979, -8.29855975, 0.137887774),
        (-52186.2437, 9230.41404, -528.275948, 13.6987616, -0.0499875664),
    ),
    "wan_t2v_14b": (
        (-5784.54975374, 5449.50911966, -1811.16591783, 256.27178429, -13.02252404),
        (-303318.725, 49053.7029, -2655.30556, 58.7365115, -0.315583525),
    ),
    "wan_i2v_480p": (
        (-302.331670, 223.948934, -52.5463970, 5.87348440, -0.201973289),
        (257151.496, -35422.9917, 1402.86849, -13.5890334, 0.132517977),
    ),
    "wan_i2v_720p": (
        (-114.36346466, 65.26524496, -18.82220707, 4.91518089, -0.23412683),
        (8107.05460, 2133.93892, -372.934672, 16.6203073, -0.0417769401),
    ),
}


def rescaled(polynomial: Polynomial, change: float) -> float:
    """Never negative, and infinite beyond the polynomial's range."""
    if not change < _range_of(polynomial):
        return math.inf
    return max(float(np.polyval(polynomial, change)), 0.0)


@functools.cache
def _range_of(polynomial: Polynomial) -> float:
    """It ends at a peak from which the curve falls by half or more: past that, a large change would look small."""
    turns = sorted(root.real for root in np.roots(np.polyder(polynomial)) if not root.imag and root.real > 0)
    heights = [*np.polyval(polynomial, turns), math.copysign(math.inf, polynomial[0])]
    ends = (turn for turn, top, after in zip(turns, heights, heights[1:], strict=False) if after < min(top, top / 2))
    return next(ends, math.inf)
