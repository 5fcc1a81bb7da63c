"""The form of a record. It holds only what neither a model nor its calls show."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Arguments = dict[str, Any]  # of a block, by name


def _as_given(arguments: Arguments, *_: object) -> Arguments:
    return arguments


@dataclass(frozen=True)
class Anatomy:
    """How workers divide a block: which arguments follow the tokens, and how its layers are cut."""

    streams: tuple[str, ...]  # the arguments of [batch, tokens, width], in the order in which attention joins them
    results: tuple[str, ...]  # the stream whose shape each result has
    heads: tuple[str, ...]
    rotation: tuple[str, int] = ("", 0)  # the argument that covers all streams, and its dimension of tokens
    follows: Mapping[str, str] = field(default_factory=dict)  # argument -> the stream whose tokens are its dimension 1
    frames: Mapping[str, str] = field(default_factory=dict)  # the same, with one entry for each equal run of tokens
    spans: Mapping[str, str] = field(default_factory=dict)  # a token's index, or a list of (start, stop, anything)
    own_mask: bool = False  # whether the block builds attention's mask from the tokens that it has
    # Attention module -> the one stream that gives its keys, or None for an input that every rank has whole.
    keys: Mapping[str, str | None] = field(default_factory=dict)
    unbatched: bool = False  # whether the streams are [tokens, width]
    # Into the form above, told whether the tokens are divided; and on the worker, back into what the block takes.
    opened: Callable[[Arguments, bool], Arguments] = _as_given
    closed: Callable[[Arguments], Arguments] = _as_given

    # Under tp. Any other linear layer is split by its outputs, which are gathered.
    opens: tuple[str, ...] = ()  # layers whose outputs stay split
    closes: tuple[str, ...] = ()  # layers that take a split input, and whose outputs are summed
    counts: tuple[str, ...] = ()  # attributes to divide
    wide_norms: tuple[str, ...] = ()  # RMS norms across all heads
    # Told of the block, a layer's name and its width: the projections that are fused along its split side.
    sections: Callable[[Any, str, int], list[int]] = lambda block, name, width: [width]


@dataclass(frozen=True)
class Block:
    """A class that has a record was read, and vouched for: without a patch it treats each sample alone, has no side
    effects, and reads nothing of its position or of the sampler's state.
    """

    takes: tuple[str, ...] = ()  # the arguments that its functions read: without one, the record does not hold
    stacked: tuple[str, ...] = ()  # arguments that may hold the batch twice: for the timestep, then for timestep zero
    regular: Callable[[Arguments], Arguments] = _as_given  # an equivalent call that one graph serves at every step
    packed: Callable[[Arguments], list[slice]] | None = None  # where a sequence has the latent's streams
    anatomy: Anatomy | None = None


@dataclass(frozen=True)
class Family:
    """Names are ComfyUI's and diffusers' alike."""

    blocks: Mapping[str, Block] = field(default_factory=dict)  # by module and class
    # Left in float by default, counted from the top of the model. So is every layer outside the blocks and trunks,
    # which covers the embedders and output layers; these are those that lie in a block list or may hold one.
    sensitive: tuple[str, ...] = ()
    # By class: groups of layers in the order of their calls, between which nothing writes into their input.
    projections: Mapping[str, tuple[tuple[str, ...], ...]] = field(default_factory=dict)
    # By the network's class: the shape of the audio latent for this many frames, where the host cannot make one.
    audio: Mapping[str, Callable[[Any, int], tuple[int, ...]]] = field(default_factory=dict)
    traceable_parts: Mapping[str, tuple[str, ...]] = field(
        default_factory=dict
    )  # of blocks that cannot be traced whole
