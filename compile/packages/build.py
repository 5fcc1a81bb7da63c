"""Export one call of a block, with its weights as arguments, and build it with AOTInductor."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from ..arguments import mapped
from ..flatten import Shape, Unsupported, flatten, unflatten, with_weights
from ..options import CompileOptions
from ..rules import tracing_rules
from .delegate import BUILT, GRAPH
from .store import CallContract, ResultJson


class ExportedCall(NamedTuple):
    arguments: Shape
    inputs: list[torch.Tensor]  # the arguments' tensors, then the weights
    first_weight: int
    varying: list[tuple[int, ...]]  # for each input, the dimensions whose size is left open


@dataclass(frozen=True)
class Count:
    """A number as the length of an empty tensor. A package leaves sizes open, but takes a number as a constant."""

    holder: torch.Tensor

    @classmethod
    def of(cls, number: int, device: torch.device) -> Count:
        return cls(torch.empty(number, 0, dtype=torch.float32, device=device))


def _number(_: str, value: object) -> object:
    return value.holder.shape[0] if isinstance(value, Count) else value


class _Stateless(nn.Module):
    def __init__(self, block: nn.Module, call: ExportedCall, outputs: list[Shape]) -> None:
        """The form of the block's result is appended to `outputs`."""
        super().__init__()

        def run(inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
            copies = [tensor.clone() for tensor in inputs[: call.first_weight]]  # a block may write into its arguments
            args, kwargs = mapped(_number, *unflatten(call.arguments, iter(copies)))
            results: list[torch.Tensor] = []
            with with_weights(block, inputs[call.first_weight :]):
                outputs.append(flatten(type(block).forward(block, *args, **kwargs), results))
            if any(copy._version and not any(copy is result for result in results) for copy in copies):
                raise Unsupported("it writes into an argument that it does not return")
            return tuple(results)

        self.run = run  # a closure, so that the block's weights are no part of this module

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.run(inputs)


def build(block: nn.Module, call: ExportedCall, settings: CompileOptions, folder: Path) -> CallContract:
    """Writes the built code and the graph into `folder`. Returns what a caller must know of them."""
    outputs: list[Shape] = []
    module = _Stateless(block, call, outputs)
    open_dims = tuple(dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in call.varying)
    configs = torch._inductor.list_mode_options(settings.mode) | dict(settings.options or {})
    files = {BUILT: io.BytesIO(), GRAPH: io.BytesIO()}  # torch's writer aborts the process if a disk is full
    with torch.inference_mode(False), torch.no_grad(), tracing_rules():
        # Blank, so that no weight can reach the files. Small integers keep any index among them in range.
        examples = tuple(
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device).zero_() for t in call.inputs
        )
        program = torch.export.export(module, examples, dynamic_shapes=(open_dims,), strict=False)
        if program.state_dict or sum(value.numel() for value in program.constants.values()) > 4096:
            raise Unsupported("it reads tensors that are neither its arguments nor its weights")
        fakes = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")][-len(examples) :]
        torch._inductor.aoti_compile_and_package(
            program, package_path=files[BUILT], inductor_configs=configs | {"triton.cudagraphs": False}
        )
        # After building, as Inductor adds conditions of its own.
        guards = fakes[0].fake_mode.shape_env.produce_guards_expression(fakes, ignore_static=False)
        program.example_inputs = None
        torch.export.save(program, files[GRAPH])
    for name, file in files.items():
        (folder / name).write_bytes(file.getvalue())
    return {
        "guards": guards or "True",
        "dtypes": [str(tensor.dtype) for tensor in call.inputs],
        "outputs": _to_json(outputs[0]),
    }


def _to_json(shape: Shape) -> ResultJson:
    kind, *items = shape
    if kind is torch.Tensor:
        return "tensor"
    if kind is None and items[1].value is None:
        return None
    if kind not in (tuple, list, dict) or (kind is dict and not all(isinstance(key, str) for key, _ in items)):
        name = "value that is no tensor" if kind is None else kind.__name__
        raise Unsupported(f"it returns a {name}")
    return [kind.__name__, [[key, _to_json(item)] for key, item in items]]
