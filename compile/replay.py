"""Run blocks as CUDA graphs: captured once for each shape, and dropped when the weights move."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from ..families.record import Arguments
from ..kernels.gpu.probe import brief, lost_context
from ..quant.layers import Storage
from .batches import Run
from .capture import GraphCapturer, Pace
from .flatten import Modes, Shape, Unsupported, flatten, modes, unflatten, weights_of
from .history import History
from .host import Memo, recall

_STAGES = 16  # each holds a copy of a block's inputs and outputs
_FORGOTTEN = 4096  # calls, after which a stage that none of them used gives way to a new one
_STALE = 512  # graphs that are kept only because the others live
_PAYS, _STRIKES = 3, 3  # a block whose graphs end this often, before this many replays, gets no more
# Free memory that a stage needs. Dynamic VRAM does not see a graph's scratch, and cannot evict in a capture.
_ROOM_BYTES, _ROOM_PER_INPUT_BYTE = 1 << 29, 32

Forms = tuple[tuple[torch.Size, torch.dtype], ...]
CallForm = tuple[type, Shape, Forms, Modes, bool]  # the last is whether inference mode is on


@dataclass
class _Stage:
    """For one form of call. All blocks read and write the same tensors, so memory does not grow with depth."""

    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    result: Shape
    used: int = 0  # at which call

    def take(self, inputs: list[torch.Tensor]) -> None:
        torch._foreach_copy_(self.inputs, inputs)

    def give(self) -> object:
        return unflatten(self.result, (tensor.clone() for tensor in self.outputs))


@dataclass
class _BlockGraph:
    """For one block and one form of call."""

    places: object  # equal for as long as the weights are where they were
    result: tuple[Shape, Forms]
    strikes: int = 0
    graph: tuple[_Stage, Callable[[], None]] | None = None
    replays: int = 0


class Replayer:
    """If `optional`, blocks that the host holds unchanged are captured, once the card waits for Python."""

    def __init__(self, history: History, optional: bool) -> None:
        self._history, self._optional = history, optional
        self._cards: dict[torch.device, _Card] = {}

    def run(
        self, name: str, block: nn.Module, call: Run, args: tuple[object, ...], kwargs: Arguments, memo: Memo | None
    ) -> object:
        """Raises Unsupported before anything has run. The history gets the reason for any other plain call."""
        inputs: list[torch.Tensor] = []
        arguments = flatten({"args": args} | kwargs, inputs)
        if len(devices := {tensor.device for tensor in inputs}) != 1:
            raise Unsupported("its arguments are not all on one device")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *block.parameters())):
            raise Unsupported("gradients are needed")
        if torch.is_autocast_enabled() and any(weight.requires_grad for weight in block.parameters()):
            raise Unsupported("autocast keeps casts of its weights, which do not last")
        if self._optional and memo is None:
            raise Unsupported("its weights are fetched or cast on every call")
        places = recall(memo, "places", object if self._optional else lambda: _places(block))
        device = devices.pop()
        card = self._cards.get(device) or self._cards.setdefault(device, _Card(device, self._history, self._optional))
        form = (type(block), arguments, _forms(inputs), modes(device), torch.is_inference_mode_enabled())
        with card.lock:
            out, self._history.graphs[name] = card.run(name, form, places, call, inputs)
        return out

    def release(self, device: torch.device) -> None:
        """End the graphs on this device, and free their memory."""
        for key in [key for key in list(self._cards) if device in (key, torch.device(key.type))]:
            if card := self._cards.pop(key, None):
                with card.lock:
                    card.clear()


class _Card:
    def __init__(self, device: torch.device, history: History, optional: bool) -> None:
        self.lock = threading.RLock()
        self._device, self._history = device, history
        self._pace = Pace(device) if optional else None
        self._recorder: GraphCapturer | None = None
        self._stages: dict[tuple[CallForm, tuple[Shape, Forms]], _Stage] = {}
        self._entries: dict[tuple[str, CallForm], _BlockGraph] = {}
        self._failed: dict[CallForm, str] = {}
        self._calls = self._stale = 0

    def clear(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
        self._recorder, self._stages, self._entries, self._stale = None, {}, {}, 0

    def run(
        self, name: str, form: CallForm, places: object, call: Run, inputs: list[torch.Tensor]
    ) -> tuple[object, str | None]:
        """The result, and why the block has no graph."""
        self._calls += 1
        if self._stale > _STALE or len(self._entries) > _FORGOTTEN:
            self.clear()
        entry = self._entries.get((name, form))
        stays = entry is not None and entry.places == places
        if entry and stays and entry.graph:
            return self._replay(entry, inputs), None
        if form in self._failed:
            raise Unsupported(self._failed[form])
        if entry and entry.strikes >= _STRIKES:
            raise Unsupported("its weights keep moving")
        if entry and stays and (self._pace is None or self._pace.waits):
            return self._capture(entry, form, call, inputs)
        out = _call_with(call, form, inputs)  # also the warm-up, in which it is compiled and its kernels are tuned
        if not stays:
            self._remember(name, form, places, entry, out)
        if self._pace is not None and not self._pace.waits:
            self._pace.launched(settled=stays)
            if self._pace.is_known and not self._pace.waits:
                return out, "the card, not Python, sets the pace"
        return out, "too few blocks have run to tell" if stays else "its weights must stay in one place for two calls"

    def _remember(self, name: str, form: CallForm, places: object, earlier: _BlockGraph | None, out: object) -> None:
        outputs: list[torch.Tensor] = []
        try:
            entry = self._entries[name, form] = _BlockGraph(places, (flatten(out, outputs), _forms(outputs)))
        except Unsupported as reason:
            self._failed[form] = str(reason)
            return
        if earlier is not None:
            entry.strikes = earlier.strikes
            if earlier.graph is not None:
                self._stale += 1
                entry.strikes = earlier.strikes + 1 if earlier.replays < _PAYS else 0

    def _replay(self, entry: _BlockGraph, inputs: list[torch.Tensor]) -> object:
        assert entry.graph is not None
        stage, replay = entry.graph
        stage.used, entry.replays = self._calls, entry.replays + 1
        stage.take(inputs)
        replay()
        return stage.give()

    def _capture(
        self, entry: _BlockGraph, form: CallForm, call: Run, inputs: list[torch.Tensor]
    ) -> tuple[object, str | None]:
        """The block reads only copies of its arguments here, so after a failure it can run again."""
        is_new, warmed = (form, entry.result) not in self._stages, []
        try:
            stage = self._stage(form, entry.result, inputs)
            run = functools.partial(_run_on, stage, call, form)
            recorder = self._recorder = self._recorder or GraphCapturer(self._device)
            if is_new or self._pace is None:  # else its code is known, and another block has shown that it can be done
                stage.take(inputs)
                never_waits = recorder.warm_up(run)
                warmed.append(stage.give())
                if not never_waits:
                    raise RuntimeError("it waits for the card")
            entry.graph = stage, recorder.capture(run)
            self._history.captures += 1
            return warmed[0] if warmed else self._replay(entry, inputs), None
        except (RuntimeError, ValueError) as error:
            if lost_context(error):
                raise
            entry.graph, self._failed[form] = None, f"it could not be captured ({brief(error)})"
        self._history.note(f"{form[0].__name__} has no CUDA graph, as {self._failed[form]}.")
        self.clear()  # memory may be what it lacked
        return warmed[0] if warmed else _call_with(call, form, inputs), self._failed[form]

    def _stage(self, form: CallForm, result: tuple[Shape, Forms], inputs: list[torch.Tensor]) -> _Stage:
        if (stage := self._stages.get((form, result))) is None:
            if len(self._stages) >= _STAGES:
                if self._calls - min(each.used for each in self._stages.values()) > _FORGOTTEN:
                    self.clear()
                raise Unsupported(f"{_STAGES} other shapes have graphs")
            needed = _ROOM_BYTES + _ROOM_PER_INPUT_BYTE * sum(tensor.nbytes for tensor in inputs)
            if self._must_have_room() and torch.cuda.mem_get_info(self._device)[0] < needed:
                self._failed[form] = f"the card has less than the {needed / 1e9:.1f} GB free that they may need"
                raise Unsupported(self._failed[form])
            blanks = [
                [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in forms]
                for forms in (_forms(inputs), result[1])
            ]
            stage = self._stages[form, result] = _Stage(blanks[0], blanks[1], result[0])
        stage.used = self._calls
        return stage

    def _must_have_room(self) -> bool:
        """Under torch's own allocator, a capture that runs out of memory fails cleanly, so the user may try."""
        if self._device.type != "cuda":
            return False
        return self._pace is not None or torch.cuda.get_allocator_backend() == "cudaMallocAsync"


def _call_with(call: Run, form: CallForm, inputs: list[torch.Tensor]) -> object:
    kwargs = unflatten(form[1], iter(inputs))
    return call(kwargs.pop("args"), kwargs)


def _run_on(stage: _Stage, call: Run, form: CallForm) -> None:
    results: list[torch.Tensor] = []
    flatten(_call_with(call, form, stage.inputs), results)
    for target, source in zip(stage.outputs, results, strict=True):
        target.copy_(source)


def _forms(tensors: list[torch.Tensor]) -> Forms:
    return tuple([(tensor.shape, tensor.dtype) for tensor in tensors])


def _places(block: nn.Module) -> tuple[object, ...]:
    """A graph reads weights by address, so it is right exactly while they are where it found them."""
    addresses = [(weight.data_ptr(), weight.shape, weight.stride(), weight.dtype) for weight in weights_of(block)]
    layers = [module for module in block.modules() if isinstance(module, Storage)]
    # Another quantization may come to lie at the same addresses.
    return addresses, [
        (layer.quench_specs, layer.quench_kernel and layer.quench_kernel.activations) for layer in layers
    ]
