"""Check a package's conditions on sizes and strides. torch prints them as Python, in which input n is `L['tn']`.

They are interpreted, not run: the Comfy Registry forbids running text as code.
"""

from __future__ import annotations

import ast
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

_Rule = Callable[[Sequence[torch.Tensor]], object]

# fmt: off
_OPERATORS: dict[type, Callable[..., object]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.USub: operator.neg, ast.Not: operator.not_,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., object]] = {
    "abs": abs, "max": max, "min": min, "round": round, "torch.sym_max": max, "torch.sym_min": min,
    "math.ceil": math.ceil, "math.floor": math.floor, "math.trunc": math.trunc, "math.log2": math.log2,
    "torch.sym_float": float, "torch._sym_sqrt": math.sqrt,
    **{name: value for name, value in SYMPY_INTERP.items() if callable(value)},
}
# fmt: on
_METHODS: dict[str, Callable[[torch.Tensor], object]] = {
    "size": lambda tensor: tensor.size(),
    "stride": lambda tensor: tensor.stride(),
    "storage_offset": lambda _: 0,  # built code starts from the data pointer
}


class Guards:
    def __init__(self, text: str) -> None:
        """Raises NotImplementedError for anything but arithmetic on sizes."""
        try:
            self._rule = _rule(ast.parse(text, mode="eval").body)
        except (SyntaxError, ValueError) as error:
            raise NotImplementedError(f"its guards cannot be read: {error}") from None

    def hold(self, inputs: Sequence[torch.Tensor]) -> bool:
        try:
            return bool(self._rule(inputs))
        except (IndexError, ZeroDivisionError):
            return False


def _rule(node: ast.expr) -> _Rule:
    match node:
        case ast.Constant(value=int() | float() as value):
            return lambda _: value
        case ast.Attribute(value=ast.Name(id="math"), attr="inf"):
            return lambda _: math.inf
        case ast.Subscript(value=ast.Name(id="L"), slice=ast.Constant(value=str() as name)):
            number = int(name.removeprefix("t"))
            return lambda inputs: inputs[number]
        case ast.Subscript(value=sizes, slice=index):
            return _applied(operator.getitem, sizes, index)
        case ast.Call(func=ast.Attribute(value=tensor, attr=method), args=[], keywords=[]) if method in _METHODS:
            return _applied(_METHODS[method], tensor)
        case ast.Call(func=function, args=arguments, keywords=[]) if ast.unparse(function) in _FUNCTIONS:
            return _applied(_FUNCTIONS[ast.unparse(function)], *arguments)
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _applied(_OPERATORS[type(op)], operand)
        case ast.BinOp(op=op, left=left, right=right) if type(op) in _OPERATORS:
            return _applied(_OPERATORS[type(op)], left, right)
        case ast.Compare(ops=ops, left=left, comparators=rest) if all(type(op) in _OPERATORS for op in ops):
            pairs = zip(ops, itertools.pairwise([left, *rest]), strict=True)
            return _joined(all, [_applied(_OPERATORS[type(op)], *pair) for op, pair in pairs])
        case ast.BoolOp(op=op, values=values):
            return _joined(all if isinstance(op, ast.And) else any, [*map(_rule, values)])
        case ast.IfExp(test=test, body=body, orelse=other):
            condition, yes, no = map(_rule, (test, body, other))
            return lambda inputs: yes(inputs) if condition(inputs) else no(inputs)
    raise ValueError(f"{ast.unparse(node):.80} is not supported")


def _applied(function: Callable[..., object], *arguments: ast.expr) -> _Rule:
    rules = [*map(_rule, arguments)]
    return lambda inputs: function(*(rule(inputs) for rule in rules))


def _joined(join: Callable[[Iterable[object]], bool], rules: list[_Rule]) -> _Rule:
    return lambda inputs: join(rule(inputs) for rule in rules)
