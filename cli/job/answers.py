"""What Quench's routes answer. The server writes these, and a job reads them."""

from __future__ import annotations

from typing import TypedDict


class Catalog(TypedDict, total=False):
    """Without a server, a job has only empty `names` and `folders`."""

    format_version: int
    quench: str
    machine: str
    pack: str
    names: dict[str, list[str]]  # this and the next: by shelf
    folders: dict[str, list[str]]


# Of a text encoder or a VAE, only `stock` is known.
ModelFacts = TypedDict(
    "ModelFacts",
    {
        "class": str,
        "guidance_embed": bool,
        "text_width": int | None,
        "needs_picture": bool,
        "stock": bool,
        "components": list[str],
        "stored": list[str],
        "packed": bool,
        "present": list[str],
        "checkpoint": bool,  # only in a guess, which has no shelf to tell by
    },
    total=False,
)
