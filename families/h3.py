"""MiniMax H3. Text, references, audio and video are segments of one sequence, each with a row of the modulation."""

from __future__ import annotations

import torch

from .record import Anatomy, Arguments, Block, Family


def _rows(arguments: Arguments) -> torch.Tensor:
    """Each token's row."""
    rows = torch.empty(arguments["x"].shape[-2], dtype=torch.long, device=arguments["x"].device)
    for start, stop, row in arguments["mod_segments"]:
        rows[start:stop] = row
    return rows


def _regular(arguments: Arguments) -> Arguments:
    """The segments' number and bounds would be part of a graph, and so would a table of one row, as at sigma 1."""
    table = arguments["t_emb"]
    table = table.repeat(2, 1) if len(table) == 1 else table
    return arguments | {"t_emb": table, "mod_segments": ((None, None, _rows(arguments)),)}


def _packed(arguments: Arguments) -> list[slice]:
    return [slice(start, stop) for start, stop, _ in arguments["mod_segments"][-2:]]


def _opened(arguments: Arguments, divided: bool) -> Arguments:
    """Under a mask, a segment has a row for each token."""
    if not divided or all(isinstance(row, int) for *_, row in arguments["mod_segments"]):
        return arguments
    return arguments | {"mod_segments": None, "rows": _rows(arguments)[None]}


def _closed(arguments: Arguments) -> Arguments:
    if (rows := arguments.pop("rows", None)) is not None:
        arguments["mod_segments"] = [(None, None, rows[0])]
    return arguments


def _sections(block: object, name: str, width: int) -> list[int]:
    count = {"attn.qkv_proj": 3, "mlp.fc1": 2}.get(name, 1)
    return [width // count] * count


_ANATOMY = Anatomy(
    streams=("x",),
    results=("x",),
    heads=("attn.heads",),
    rotation=("rope_freqs", 1),
    follows={"rows": "x"},
    spans={"mod_segments": "x"},
    unbatched=True,
    opened=_opened,
    closed=_closed,
    opens=("attn.qkv_proj", "mlp.fc1"),
    closes=("attn.out_proj", "mlp.fc2"),
    counts=("attn.heads",),
    sections=_sections,
)
_BLOCK = Block(takes=("x", "t_emb", "mod_segments"), regular=_regular, packed=_packed, anatomy=_ANATOMY)
H3 = Family({"comfy.ldm.minimax.model.DiTBlock": _BLOCK})
