"""Every stock node that takes a MODEL and returns one, before and after our nodes, against the graph without ours.

The card, a second one, their streams and comfy-aimdo's native library are simulated.
"""

import asyncio
import fnmatch
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from support import error
from support.models import compiled, quantize, report
from support.stock import inputs
from support.stock.cases import CASES, NOT_EXERCISED
from support.stock.families import load, predictions

# isort: split
import comfy.model_management as management
import folder_paths

import nodes
from comfyui_quench import QuenchError
from comfyui_quench.nodes import QuenchOffload
from support.offload import CARD, SimulatedPaging, SimulatedStreams
from support.stepcache import cached

pytestmark = pytest.mark.slow

EXACT = 1e-4
INT8 = 0.06  # without any other node, the small UNet has 0.03


class Ours(NamedTuple):
    apply: Callable
    worked: Callable  # of the report
    bound: float = EXACT
    lingering: bool = False


def offload(model):
    return QuenchOffload.execute(model, resident_blocks=1).result[0]


def packed(found):
    return any(layer["weights_dtype"] == "int8" for layer in found["layers"])


def streamed(found):
    return "offload" in found and found["offload"]["blocks_streamed"]


OURS = {
    # The weights lie on the int8 grid, so these settings lose nothing.
    "quantize": Ours(
        lambda model: quantize(model, matmul="off", hadamard=False, group_size=-1, lora="side_branch"), packed
    ),
    "quantize_defaults": Ours(quantize, packed, INT8),
    "compile": Ours(lambda model: compiled(model, backend="eager"), lambda found: found["blocks_compiled"]),
    "step_cache": Ours(lambda model: cached(model, 0.01), lambda found: found["steps_skipped"], 1e-3, lingering=True),
    "offload": Ours(offload, streamed),
    "offload_dynamic": Ours(offload, streamed),
}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """The host's own list of such nodes, by ID."""
    files = inputs.write_files(tmp_path_factory.mktemp("files"))
    with mock.patch.dict(nodes.NODE_CLASS_MAPPINGS), mock.patch.dict(folder_paths.folder_names_and_paths, files):
        failed = asyncio.run(nodes.init_builtin_extra_nodes())
        assert set(failed) <= {"nodes_replacements.py"}  # it needs the server, and has no nodes
        yield {name: node for name, node in nodes.NODE_CLASS_MAPPINGS.items() if patches_a_model(node)}


def patches_a_model(node):
    if "MODEL" not in node.RETURN_TYPES or not getattr(node, "RELATIVE_PYTHON_MODULE", "nodes").startswith(
        ("nodes", "comfy_extras")
    ):
        return False
    return any(entry[0] == "MODEL" for group in node.INPUT_TYPES().values() for entry in group.values())


def test_every_node_is_exercised_or_listed_with_a_reason(stock):
    exercised = {case.node for case in CASES}
    assert set(stock) == exercised | set(NOT_EXERCISED) and not exercised & set(NOT_EXERCISED)


_references = {}


def without_us(case, node, lingering):
    """What the model predicts by itself, and with the node."""
    if (case, lingering) not in _references:
        source = load(case.family, inputs.CPU)
        plain = predictions(source, case.family, lingering, **case.sampling)
        _references[case, lingering] = (
            plain,
            predictions(case.apply(source, node), case.family, lingering, **case.sampling),
        )
    return _references[case, lingering]


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_result_is_that_of_the_graph_without_us(case, name, order, stock, monkeypatch):
    ours, node = OURS[name], stock[case.node]
    device = CARD if name.startswith("offload") else inputs.CPU
    monkeypatch.setattr(management, "get_all_torch_devices", lambda **_: [device, torch.device("cpu", 1)])
    plain, expected = without_us(case, node, ours.lingering)

    def off_by(model, reference):
        return error(predictions(model, case.family, ours.lingering, **case.sampling), reference)

    if name == "offload_dynamic":
        SimulatedPaging(monkeypatch)
    source = load(case.family, device)
    card = SimulatedStreams(monkeypatch, source.model.diffusion_model, 1e-9) if device == CARD else None

    def among(patterns):
        return any(fnmatch.fnmatch(f"{name}-{order}", pattern) for pattern in patterns)

    def graph():
        steps = [lambda model: case.apply(model, node), ours.apply][:: 1 if order == "before" else -1]
        between = steps[0](source)
        model = steps[1](between)
        # Stock dynamic VRAM swaps the sigmas of two noise schedules if one tree is loaded with both.
        if name == "offload_dynamic" and "model_sampling" in model.object_patches:
            return model, None, None
        first = predictions(between, case.family, ours.lingering, **case.sampling)
        return steps[1](between), between, first  # from a MODEL that is loaded

    if among(case.refused):
        with pytest.raises(QuenchError, match=r"Move that node|Remove one of the two|in its place"):
            off_by(graph()[0], expected)
    else:
        model, between, first = graph()
        bound = INT8 if case.merges and name == "quantize" else ours.bound
        assert off_by(model, expected) < case.gain * bound + case.noise
        assert bool(ours.worked(report(model))) != among(case.idle) and not (card and card.hazards)
        assert between is None or off_by(between, first) < EXACT
    assert off_by(source, plain) < EXACT
    assert case.inert == (plain.shape == expected.shape and error(plain, expected) < 20 * EXACT)
