"""Read the nodes that make a layer's input out of a graph, as a `Prologue`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..kernels.prologue import BINARY, MOST_INPUTS, MOST_KEPT, UNARY, WIDEST, Prologue

aten, prims = torch.ops.aten, torch.ops.prims

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_CASTS = (prims.convert_element_type.default, aten.clone.default, aten.alias.default)
_VIEWS = (aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.expand.default)
_MOST_STEPS = 64


def example(node: Node) -> Any:
    return node.meta.get("val")


def _same(left: Sequence[int | torch.SymInt], right: Sequence[int | torch.SymInt]) -> bool:
    """Whatever the sizes that vary. It adds no guard."""
    return len(left) == len(right) and all(statically_known_true(a == b) for a, b in zip(left, right, strict=True))


class _Unfit(Exception):
    pass


class Producers(NamedTuple):
    prologue: Prologue
    inputs: list[Node]
    kept: list[Node]  # the nodes that the prologue's kept values replace

    @classmethod
    def of(cls, x: Node, readers: Collection[Node], is_later: Callable[[Node], bool]) -> Producers | None:
        """The longest run of steps before `x` that one kernel can do; None if that is no work at all.

        `readers` are the ops that the prologue is for. A value that others need too is kept if they all come later,
        and else the run starts after it, so that nothing of the input's size is computed twice.
        """
        value = example(x)
        if value.ndim not in (2, 3) or not isinstance(value.shape[-1], int) or not 1 < value.shape[-1] <= WIDEST:
            return None
        cuts, depth = set[Node](), _MOST_STEPS
        while depth:
            reader = _Reader(value, cuts, depth)
            try:
                result = reader.read(x, 0, value.shape[-1], 0)
            except _Unfit:
                depth = reader.deepest - 1 if reader.deepest else 0
                continue
            needed = {node: users for node in reader.large if (users := set(node.users) - reader.inside - set(readers))}
            kept = [node for node, users in needed.items() if reader.can_keep(node) and all(map(is_later, users))]
            if unkept := [node for node in needed if node not in kept[-MOST_KEPT:] and not _is_widening(node)]:
                cuts.add(unkept[-1])
                continue
            return reader.finish(result, [node for node in kept[-MOST_KEPT:] if not _is_widening(node)])
        return None


def _is_widening(node: Node) -> bool:
    """Others can do such a cast again at no cost, as long as its source is in memory."""
    return node.target is _CASTS[0] and example(node).itemsize > example(node.all_input_nodes[0]).itemsize


def _is_gathered(node: Node) -> bool:
    """Rows of a small table, as H3's modulation. Inductor reads them in place, but for us it would write them out."""
    while node.target is not aten.index.Tensor:
        pointwise = node.target in _CASTS or torch.Tag.pointwise in getattr(node.target, "tags", ())
        if not pointwise or len(node.all_input_nodes) != 1:
            return False
        (node,) = node.all_input_nodes
    return True


def _by_heads(node: Node) -> Node | None:
    """If `node` is tokens of a copy that only lays attention's heads side by side: the same tokens before that copy."""
    tokens = node.args[1:] if node.target is aten.slice.Tensor and node.args[1:2] == (1,) else None
    view: Any = node.args[0] if tokens else node
    if view.target not in _VIEWS[:3] or view.args[0].target is not aten.clone.default:
        return None
    source = view.args[0].args[0]
    before, after = example(source), example(view)
    if (before.ndim, after.ndim) != (4, 3) or not _same(before.shape[:2], after.shape[:2]):
        return None
    if not all(isinstance(size, int) for size in before.shape[2:]) or not _same(before.stride()[3:], [1]):
        return None
    if tokens:
        with node.graph.inserting_before(node), before.fake_mode:
            source = node.graph.call_function(aten.slice.Tensor, (source, *tokens))
            source.meta["val"] = aten.slice.Tensor(before, *torch.fx.map_arg(tokens, example))
    return source


class _Reader:
    """Turns nodes into steps, down to `depth` nodes before the result. Any other node is an input."""

    def __init__(self, result: torch.Tensor, cuts: Collection[Node], depth: int) -> None:
        self.result, self.cuts, self.depth, self.deepest = result, cuts, depth, 0
        self.steps: list[tuple[str | float, ...]] = []
        self.inputs: list[Node] = []
        self.inside: set[Node] = set()
        self.large: list[Node] = []  # those inside that have a value for every row and column, sources first
        self._found: dict[tuple[Node, int], int] = {}

    def can_keep(self, node: Node) -> bool:
        value = example(node)
        dense = _same(value.stride()[-2:], (value.shape[-1], 1))
        dense = dense and (
            value.ndim == 2 or _same(value.shape[:1], [1]) or _same(value.stride()[:1], [value[0].numel()])
        )
        return (node, 0) in self._found and _same(value.shape, self.result.shape) and dense

    def finish(self, result: int, kept: list[Node]) -> Producers | None:
        like = next((i for i, node in enumerate(self.inputs) if self._has_all_rows(example(node))), None)
        if like is None or all(step[0] == "load" for step in self.steps):
            return None
        stored = tuple((self._found[node, 0], _name(example(node).dtype)) for node in kept)
        sizes = self.result.shape[-1], _name(self.result.dtype)
        return Producers(
            Prologue(tuple(self.steps), result, stored, like, self.result.ndim - 1, *sizes, self._title(kept)),
            self.inputs,
            kept,
        )

    def _title(self, kept: list[Node]) -> str:
        names = {step[0] for step in self.steps}
        parts = {
            "heads": "heads" in names,
            "residual": kept,
            "norm": "mean" in names,
            "modulation": "mean" in names and any(not self._has_all_rows(example(node)) for node in self.inputs),
            "gelu": names & {"tanh", "erf"} and "mean" not in names,
            "silu": names & {"sigmoid", "exp"},
            "cat": "cat" in names,
        }
        return "_".join(["fused", *([part for part, there in parts.items() if there] or ["pointwise"]), "quantize"])

    def _has_all_rows(self, value: torch.Tensor) -> bool:
        lead = self.result.shape[:-1]
        return value.ndim > len(lead) and _same(value.shape[: len(lead)], lead)

    def _fits(self, given: object) -> bool:
        """Whether it can be an operand."""
        if not isinstance(given, Node):
            return isinstance(given, int | float) and abs(given) < 1e38
        value = example(given)
        if not isinstance(value, torch.Tensor) or value.dtype not in _FLOATS or value.device != self.result.device:
            return False
        return 0 < value.ndim <= self.result.ndim and isinstance(value.shape[-1], int) and not _is_gathered(given)

    def _add(self, *step: str | float) -> int:
        if step not in self.steps:
            self.steps.append(step)
        if len(self.steps) > _MOST_STEPS:
            raise _Unfit
        return self.steps.index(step)

    def read(self, given: Any, start: int, width: int, depth: int) -> int:
        """The step of a number, or of a node whose value stands at `width` columns from `start`."""
        if not isinstance(given, Node):
            return self._add("constant", float(given))
        if (given, start) not in self._found:
            self.deepest, own = max(self.deepest, depth), example(given).shape[-1]
            is_open = depth < self.depth and given not in self.cuts and given.op == "call_function"
            step = self._computed(given, start, width, depth + 1) if is_open else None
            if step is None:
                heads = _by_heads(given) if self.result.ndim == 3 else None
                how = ("heads", self._slot(heads), start, own, example(heads).shape[-1]) if heads else None
                step = self._add(*how or ("load", self._slot(given), start, own))
            else:
                self.inside.add(given)
                if own > 1 and self._has_all_rows(example(given)):
                    self.large.append(given)
            self._found[given, start] = step
        return self._found[given, start]

    def _slot(self, node: Node) -> int:
        if node not in self.inputs:
            self.inputs.append(node)
        if len(self.inputs) > MOST_INPUTS:
            raise _Unfit
        return self.inputs.index(node)

    def _computed(self, node: Node, start: int, width: int, depth: int) -> int | None:
        """None, and no new step, if the kernel cannot compute this node."""
        arguments: Any = node.args
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
        name = name if getattr(node.target, "namespace", "") in ("aten", "prims") else ""

        def operand(index: int) -> int:
            return self.read(arguments[index], start, width, depth)

        if node.target is operator.getitem:
            return self._moment(node, start, depth)
        if node.target is aten.cat.default:
            return self._cat(node, start, depth)
        if not arguments or not self._fits(arguments[0]):
            return None
        if node.target in _CASTS or (node.target in _VIEWS and _same(example(arguments[0]).shape, example(node).shape)):
            return operand(0)
        if node.target is aten.mean.dim:
            return self._add("mean", self._row(arguments[0], depth)) if self._over_rows(node) else None
        if node.kwargs or not all(map(self._fits, arguments)):
            return None
        if name in UNARY and name != "mean" and len(arguments) == 1:
            return self._add(name, operand(0))
        if name in BINARY and len(arguments) == 2:
            return self._add(name, operand(0), operand(1))
        if name == "neg":
            return self._add("mul", operand(0), self._add("constant", -1.0))
        if name == "reciprocal":
            return self._add("div", self._add("constant", 1.0), operand(0))
        if name in ("fma", "addcmul") and len(arguments) == 3:
            a, b, c = (0, 1, 2) if name == "fma" else (1, 2, 0)
            return self._add("add", self._add("mul", operand(a), operand(b)), operand(c))
        if node.target is aten.pow.Tensor_Scalar and arguments[1] in (2, 3):
            square = self._add("mul", operand(0), operand(0))
            return square if arguments[1] == 2 else self._add("mul", square, operand(0))
        return None

    def _row(self, node: Node, depth: int) -> int:
        return self.read(node, 0, self.result.shape[-1], depth)

    def _over_rows(self, node: Node) -> bool:
        """Whether a reduction is over whole rows of the result's width, and keeps their dimension."""
        source, dims, *rest = (*node.args, None)
        if not isinstance(source, Node) or not self._fits(source) or "dtype" in node.kwargs:
            return False
        value = example(source)
        whole = value.shape[-1] == self.result.shape[-1] and dims in ([-1], [value.ndim - 1])
        return whole and bool(node.kwargs.get("keepdim") or rest[:1] == [True])

    def _moment(self, node: Node, start: int, depth: int) -> int | None:
        """The variance or the mean of a layer norm."""
        both: Any = node.args[0]
        if (
            both.target is not aten.var_mean.correction
            or both.kwargs.get("correction") != 0
            or not self._over_rows(both)
        ):
            return None
        self.inside.add(both)
        x = self._row(both.args[0], depth)
        mean = self._add("mean", x)
        if node.args[1] == 1:
            return mean
        centred = self._add("sub", x, mean)
        return self._add("mean", self._add("mul", centred, centred))

    def _cat(self, node: Node, start: int, depth: int) -> int | None:
        parts: Any = node.args[0]
        if node.args[1:] not in ((-1,), (example(node).ndim - 1,)) or not all(map(self._fits, parts)):
            return None
        joined, at = None, start
        for part in parts:
            stop = at + example(part).shape[-1]
            step = self.read(part, at, stop - at, depth)
            joined, at = step if joined is None else self._add("cat", joined, step, start, at, stop), stop
        return joined


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
