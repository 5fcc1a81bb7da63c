"""A compiler pass that joins the quantizing of activations to the norm, modulation or GELU that makes them.

It runs on Inductor's graph, so no model's code knows of it. Layers that read one input become one
`quench.joined_linear`, which is given the inputs of the steps before them, and those steps as a `Prologue`. The op
gives the same result whichever kernels run it, so the pass needs to know nothing of the card.
"""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node

from ..kernels import joined, ops, prologue
from ..kernels.joined import Group, Member, load_group
from ..kernels.layer import FEW_ROWS
from . import producers
from .producers import Producers, example


class FuseQuantize(CustomGraphPass):
    def __init__(self, devices: tuple[str, ...] = ("cuda",)) -> None:
        """A CPU's rows stay in its cache between two steps, so there is little to gain there."""
        self.devices = devices

    def uuid(self) -> bytes:
        return get_hash_for_files(
            (__file__, *(str(m.__file__) for m in (producers, joined, prologue))), str(self.devices)
        )

    def __call__(self, graph: Graph) -> None:
        for layers in _by_input(graph):
            x = example(_input(layers[0]))
            if x.device.type in self.devices and _usual_rows(x) >= FEW_ROWS:
                _fuse(graph, layers)


def _input(layer: Node) -> Node:
    given: Any = layer.args[0]
    return given if layer.target is ops.linear else given[0]


def _by_input(graph: Graph) -> list[list[Node]]:
    found = collections.defaultdict(list)
    for node in graph.nodes:
        if node.target is ops.linear or (node.target is ops.joined_linear and not _parts(node)[0].prologue):
            found[_input(node)].append(node)
    return list(found.values())


def _usual_rows(x: torch.Tensor) -> int:
    """By the sizes of the call that is being compiled. Reading their hints adds no guard."""
    return math.prod(size if isinstance(size, int) else size.node.hint or FEW_ROWS for size in x.shape[:-1])


def _parts(layer: Node) -> tuple[Group, list[Node], str]:
    """A layer op as the arguments of `joined_linear`."""
    arguments: Any = layer.args
    if layer.target is ops.joined_linear:
        return load_group(arguments[2]), list(arguments[1]), arguments[3]
    _, _, planes, bias, branch, specs, activations, label = arguments
    member = Member(specs, activations, bias is not None, branch is not None)
    return Group((member,)), [*planes, *(node for node in (bias, branch) if node is not None)], label


def _fuse(graph: Graph, layers: Sequence[Node]) -> None:
    """The new op stands where the first layer stood. A layer whose weights are not ready by then is left as it is."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    first, x = layers[0], _input(layers[0])
    layers = [layer for layer in layers if all(order[weight] < order[first] for weight in _parts(layer)[1])]
    groups, weights, labels = zip(*map(_parts, layers), strict=True)
    members = tuple(member for group in groups for member in group.members)
    if all(member.activations == "float" for member in members):
        return
    shared = {user for user in x.users if user.target is ops.quantize_rows and _serves_only(user, layers)}
    found = Producers.of(x, {*layers, *shared}, lambda user: order[user] > order[first])
    if found is None and len(layers) == 1:
        return
    inputs, kept = (found.inputs, found.kept) if found else ([x], [])
    group = Group(members, found and found.prologue)
    with graph.inserting_before(first):
        node = graph.call_function(
            ops.joined_linear, (inputs, [w for own in weights for w in own], group.dump(), "+".join(labels))
        )
        _describe(node)
        results = [graph.call_function(operator.getitem, (node, i)) for i in range(len(members) + len(kept))]
    for result, value in zip(results, node.meta["val"], strict=True):
        result.meta["val"] = value
    at = 0
    for layer, own in zip(layers, groups, strict=True):
        if layer.target is ops.linear:
            layer.replace_all_uses_with(results[at])
        for part in layer.users:
            part.replace_all_uses_with(results[at + cast(int, part.args[1])])
        at += len(own.members)
    for old, new in zip(kept, results[at:], strict=True):
        old.replace_all_uses_with(new, lambda user: order.get(user, 0) > order[first])
    for layer in layers:
        _erase(graph, layer)


def _serves_only(quantize: Node, layers: Sequence[Node]) -> bool:
    return all(user in layers for part in quantize.users for user in part.users)


def _describe(node: Node) -> None:
    """What Inductor reads of an op that it does not lower: its results, and the strides that its inputs must keep."""
    arguments: Any = torch.fx.map_arg(node.args, example)
    with arguments[0][0].fake_mode:
        node.meta["val"] = ops.joined_linear(*arguments)
    node.meta["eager_input_vals"] = arguments, {}


def _erase(graph: Graph, layer: Node) -> None:
    """With the results that were taken from it, and all that only it needed."""
    pending = [*layer.users, layer][::-1]
    while pending:
        node = pending.pop()
        if not node.users and not node._erased and node.op == "call_function" and not node.is_impure():
            pending += node.all_input_nodes
            graph.erase_node(node)
