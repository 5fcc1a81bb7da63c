"""The work that benchmarks time: layers and Flux-shaped blocks with random weights, and Quench's entries for them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from ...compile.api import compile_blocks
from ...compile.options import CompileOptions
from ...compile.toolchain import check_device
from ...errors import QuenchError
from ...quant.api import quantize
from .timing import Contender

Tensor = torch.Tensor

HEAD = 128
NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


class Work(NamedTuple):
    title: str
    module: nn.Module  # in 16 bits
    inputs: list[Tensor]
    operations: float  # in one call: two for each multiply-add with a weight
    layers: int = 1  # times are given for one of them

    @property
    def dtype(self) -> torch.dtype:
        return self.inputs[0].dtype

    def widened(self) -> nn.Module:
        return copy.deepcopy(self.module).float()

    @torch.no_grad()
    def expected(self) -> Tensor:
        return self.widened()(*(x.float() for x in self.inputs)).cpu()


class Stream(nn.Module):
    """The layers that one kind of token has in a double block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale)


def _attend(qkv: Tensor, angles: Tensor) -> Tensor:
    """Attention with normalized and rotated queries and keys, for [B, tokens, 3 * width]."""
    query, key, value = qkv.unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
    cos, sin = angles.cos(), angles.sin()

    def placed(x: Tensor) -> Tensor:
        first, second = F.rms_norm(x, (HEAD,), eps=1e-6).chunk(2, -1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)

    return F.scaled_dot_product_attention(placed(query), placed(key), value).transpose(1, 2).flatten(2)


class DoubleBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.text, self.image = Stream(width), Stream(width)

    def forward(self, text: Tensor, image: Tensor, vector: Tensor, angles: Tensor) -> Tensor:
        streams = [
            (s, x, s.modulation(F.silu(vector)).chunk(6, -1)) for s, x in ((self.text, text), (self.image, image))
        ]
        attended = _attend(torch.cat([s.qkv(_modulated(x, *mod[:2])) for s, x, mod in streams], 1), angles)
        results = []
        for (stream, x, mod), part in zip(streams, attended.split([text.shape[1], image.shape[1]], 1), strict=True):
            x = torch.addcmul(x, mod[2], stream.out(part))
            results.append(torch.addcmul(x, mod[5], stream.mlp(_modulated(x, *mod[3:5]))))
        return torch.cat(results, 1)


class SingleBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 3 * width)
        self.expand, self.out = nn.Linear(width, 7 * width), nn.Linear(5 * width, width)

    def forward(self, x: Tensor, vector: Tensor, angles: Tensor) -> Tensor:
        shift, scale, gate = self.modulation(F.silu(vector)).chunk(3, -1)
        qkv, hidden = self.expand(_modulated(x, shift, scale)).split([3 * x.shape[-1], 4 * x.shape[-1]], -1)
        both = torch.cat([_attend(qkv, angles), F.gelu(hidden, approximate="tanh")], -1)
        return torch.addcmul(x, gate, self.out(both))


class Blocks(nn.Module):
    """One double and one single block, with the layer shapes of Flux."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.double_blocks, self.single_blocks = (
            nn.ModuleList([DoubleBlock(width)]),
            nn.ModuleList([SingleBlock(width)]),
        )

    def forward(self, text: Tensor, image: Tensor, vector: Tensor, angles: Tensor) -> Tensor:
        return self.single_blocks[0](self.double_blocks[0](text, image, vector, angles), vector, angles)


class Several(nn.Module):
    """Layers that take the same input. With enough of them, none finds its weights still in cache."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Tensor:
        results = [layer(x) for layer in self.layers]
        return results[0] if len(results) == 1 else torch.cat(results)


def randomized(
    build: Callable[[], nn.Module], shapes: Sequence[tuple[int, ...]], device: torch.device, dtype: torch.dtype
) -> tuple[nn.Module, list[Tensor]]:
    """The module with normal weights that keep the size of a signal, and normal inputs. They repeat on one device."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(shape: Sequence[int], size: float = 1.0) -> Tensor:
        return torch.randn(shape, generator=generator, device=device).mul_(size).to(dtype)

    with torch.device("meta"):
        module = build()
    state = {
        name: normal(p.shape, p[0].numel() ** -0.5) if p.ndim > 1 else normal(p.shape, 0.1) + ("bias" not in name)
        for name, p in module.state_dict().items()
    }
    module.load_state_dict(state, assign=True)
    return module.requires_grad_(False).eval(), [normal(shape) for shape in shapes]


def linear_work(shape: tuple[int, int, int], device: torch.device, dtype: torch.dtype, layers: int = 1) -> Work:
    rows, columns, width = shape
    made = randomized(lambda: Several([nn.Linear(columns, width) for _ in range(layers)]), [shape[:2]], device, dtype)
    return Work(f"Linear, {rows} x {columns} x {width}", *made, 2 * rows * columns * width * layers, layers)


def conv_work(channels: int, side: int, device: torch.device, dtype: torch.dtype) -> Work:
    shapes = [(1, channels, side, side)]
    made = randomized(lambda: Several([nn.Conv2d(channels, channels, 3, padding=1)]), shapes, device, dtype)
    return Work(f"Conv2d 3 x 3, {channels} channels, {side} x {side}", *made, 18 * (channels * side) ** 2)


def block_work(
    width: int,
    image: int,
    text: int,
    device: torch.device,
    dtype: torch.dtype,
    build: Callable[[int], nn.Module] = Blocks,
) -> Work:
    shapes = [(1, text, width), (1, image, width), (1, 1, width), (text + image, HEAD // 2)]
    title = f"A double and a single Flux block, width {width}, {image} image and {text} text tokens"
    return Work(title, *randomized(lambda: build(width), shapes, device, dtype), 48 * width**2 * (image + text))


def quantized(work: Work, weights_dtype: str, matmul: str = "int8", **options: Any) -> nn.Module:
    """Every layer, as the peers do: also the first modulation layer, which a whole model keeps in float."""
    return quantize(work.module, weights_dtype, matmul=matmul, overrides=f"*: {weights_dtype}", **options)


def _compiled(make: Callable[[], nn.Module], device: torch.device) -> nn.Module:
    if missing := check_device(CompileOptions(), device):  # compile_blocks would warn and time the eager blocks
        raise QuenchError(missing)
    return compile_blocks(make())


def lineup(work: Work, types: Sequence[tuple[str, str]], rates: dict[str, float], compiled: bool) -> list[Contender]:
    """The float baselines, then Quench for each pair of weight type and matmul. `rates` are operations a second."""
    name, wide = NAMES[work.dtype], torch.float32
    estimates = {key: work.operations / rate for key, rate in rates.items()}
    base = Contender(name, lambda: work.module, work.dtype, estimate=estimates.get(name, 0))
    ours = [
        Contender(f"Quench {dtype}", functools.cache(functools.partial(quantized, work, dtype, matmul)), work.dtype)
        for dtype, matmul in types
    ]
    found = [base, Contender("fp32", work.widened, wide, estimate=estimates.get("fp32", 0)), *ours]
    for eager in [base, *ours] if compiled else []:
        make = functools.partial(_compiled, eager.make, work.inputs[0].device)
        found.append(Contender(f"{eager.name}, compiled", make, work.dtype, True, eager.estimate))
    return found
