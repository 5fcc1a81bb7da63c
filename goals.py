"""What Quench Optimize chooses for a goal. The same facts always give the same choices, and none depends on load."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

GOALS = ("balanced", "fastest", "smallest", "closest")
FP8 = "float8_e4m3fn"
LADDERS = {  # the types that a goal accepts, best first; the first that fits, or streams at no cost, is taken
    "balanced": ("int8", "w6a8", "uint5"),
    "fastest": ("int8", "w6a8", "uint5", "w4a8"),
    "smallest": ("w4a8",),
    "closest": ("int8",),
}
TYPES = (*LADDERS["fastest"], FP8)

KEPT = "kept"  # the value of a setting that stays as the input MODEL has it
OFF = "off"


class Link(NamedTuple):
    """What decides whether streaming hides behind the compute. All of it is rated, and none of it measured."""

    bandwidth: float  # bytes a second, from RAM to the card
    speed: float  # int8 operations a second
    ram: int  # bytes for weights
    pinnable: int


@dataclass(frozen=True)
class Machine:
    name: str
    kind: str  # torch's device type
    room: int | None = None  # bytes for weights, once ComfyUI has unloaded all else; None where memory is shared
    no_int8: str | None = None  # why int8 activations are no gain here
    no_fp8: str | None = "it has no fp8 matmul"
    no_compiler: str | None = None
    link: Link | None = None  # None where transfers cannot overlap the compute
    no_four_bits: str | None = "it has no 4-bit matmul"


@dataclass(frozen=True)
class Model:
    size: int  # bytes, as it comes
    sizes: Mapping[str, int]  # bytes in each of TYPES; empty if Quench can read none of its layers
    bits: float = 16  # for each weight of those layers, as it comes, with the scales
    packed: bool = False  # in codes that Quench's kernels read
    blocks: bool = True
    foreign: bool = False  # another pack has packed some of its weights
    settled: frozenset[str] = frozenset()  # the settings that earlier nodes made
    operations: float = 0  # of one pass over a picture, at the least
    largest_block: float = 0  # as a share of the weights
    adopted: bool = False  # those codes are in one of ComfyUI's formats, or from GGUF
    known_blocks: bool = False  # all have a record, and so no side effects that a CUDA graph would lose


class Choice(NamedTuple):
    value: str
    reason: str


class Decision(NamedTuple):
    weights: Choice
    matmul: Choice
    compile: Choice
    attention: Choice
    offload: Choice


_EARLIER = Choice(KEPT, "an earlier node set it")


def decide(goal: str, machine: Machine, model: Model) -> Decision:
    weights = _weights(goal, machine, model)
    decision = Decision(
        weights,
        _matmul(goal, machine, model, weights.value),
        _compile(goal, machine, model),
        _attention(goal),
        offload_for(machine, model, model.sizes.get(weights.value, model.size)),
    )
    return decision._replace(**dict.fromkeys(model.settled, _EARLIER))


def _weights(goal: str, machine: Machine, model: Model) -> Choice:
    if "weights" in model.settled:
        return _EARLIER
    if not model.sizes:
        return Choice(KEPT, "another pack has packed them" if model.foreign else "no layer gains from quantizing")
    if model.bits < 8:
        return Choice(KEPT, f"they take {model.bits:.1f} bits already, and a second rounding would add its error")
    rounded, ladder = model.bits < 12, LADDERS[goal]
    if goal == "fastest" and machine.no_int8 and not machine.no_fp8:
        ladder = (FP8, *ladder[1:])
    keeps = rounded and goal != "smallest" and (model.packed or goal == "closest")
    if keeps and (goal == "closest" or model.adopted or _runs_freely(machine, model, model.size)):
        return Choice(KEPT, "they are quantized already")
    ladder = ladder[1:] if keeps else ladder
    dtype = next((each for each in ladder if _runs_freely(machine, model, model.sizes[each])), ladder[-1])
    if goal == "smallest":
        why = "the smallest type that keeps the picture"
    elif dtype == FP8:
        why = "this card gains from fp8 and not from int8"
    elif dtype == "int8":
        why = "almost no change to the picture"
    else:
        best = _runs_freely(machine, model, model.sizes[dtype])
        which = "this is the best type that does not" if best else f"{goal} goes no lower"
        why = f"8 bits ({_size(model.sizes['int8'])}) do not fit and would wait for streaming, and {which}"
    again = "; they were quantized already, so the two errors add up" if rounded else ""
    return Choice(dtype, f"{_size(model.size)} become {_size(model.sizes[dtype])}; {why}{again}")


def _matmul(goal: str, machine: Machine, model: Model, weights: str) -> Choice:
    if "weights" in model.settled:
        return _EARLIER
    if weights == KEPT and not model.packed:
        return Choice(KEPT, "Quench's kernels need Quench's weights")
    if goal == "closest":
        return Choice(OFF, "activations stay in float")
    if weights == KEPT:
        return Choice(KEPT, "it stays as the weights have it")
    if weights == FP8:
        return Choice("auto", "fp8 activations are faster here")
    if machine.no_int8:
        return Choice("auto", f"activations stay in float, as {machine.no_int8}")
    return Choice("auto", "int8 activations are faster here")


def _compile(goal: str, machine: Machine, model: Model) -> Choice:
    if model.foreign:
        return Choice(OFF, "another pack's layers may not trace")
    if not model.blocks:
        return Choice(OFF, "the model has no repeated blocks")
    if machine.kind not in ("cpu", "cuda"):
        return Choice(OFF, f"it is untested on {machine.kind} devices")
    if machine.kind == "cpu" and goal != "fastest":
        return Choice(OFF, "a CPU gains little for the wait; the goal fastest turns it on")
    if machine.no_compiler:
        return Choice(OFF, machine.no_compiler)
    return Choice("blocks", "the first step waits for it, and later ones are faster")


def _attention(goal: str) -> Choice:
    if goal == "fastest":
        return Choice("auto", "the fastest backend that passes its check")
    return Choice(KEPT, "only the goal fastest rounds it")


def offload_for(machine: Machine, model: Model, size: int) -> Choice:
    if machine.room is None:
        return Choice(OFF, "this device has no memory of its own")
    if _fits(machine, size):
        return Choice(OFF, f"{_size(size)} fit in the {_size(machine.room)} that the card has for weights")
    why = f"{_size(size)} exceed the {_size(machine.room)} that the card has for weights"
    if model.foreign or not model.blocks:
        return Choice(OFF, f"{why}, but only ComfyUI's own offload can move this model")
    if times := _hidden_transfer(machine, model, size):
        why += "; streaming the rest should take {:.0f} ms, behind {:.0f} ms or more of compute".format(*times)
    return Choice("blocks", why)


def _runs_freely(machine: Machine, model: Model, size: int) -> bool:
    return _fits(machine, size) or _hidden_transfer(machine, model, size) is not None


def _hidden_transfer(machine: Machine, model: Model, size: int) -> tuple[float, float] | None:
    """The milliseconds that a pass streams and computes for, unless it would wait for its weights."""
    link = machine.link
    if link is None or machine.room is None or model.foreign or not model.blocks:
        return None
    streamed = size - machine.room + 2 * model.largest_block * size  # two blocks' room goes to the buffers
    transfer, compute = 1e3 * streamed / link.bandwidth, 1e3 * model.operations / link.speed
    hides = transfer <= compute and size <= link.ram and streamed <= min(link.pinnable, size)
    return (transfer, compute) if hides else None


def _fits(machine: Machine, size: int) -> bool:
    return machine.room is None or size <= machine.room


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
