"""What all node schemas share. On a ComfyUI that is too old, nodes still register, and say so when they run."""

from __future__ import annotations

from comfy_api.latest import io

from .host.contract import too_old


def schema(node_id: str, name: str, description: str, aliases: list[str], **fields: object) -> io.Schema:
    fields.setdefault("outputs", [io.Model.Output()])
    fields["search_aliases"] = aliases
    for newer in ("search_aliases", "has_intermediate_output") if too_old() else ():
        fields.pop(newer, None)
    return io.Schema(node_id=node_id, display_name=name, category="Quench", description=description, **fields)


def option(
    kind: type[io.ComfyTypeIO], name: str, default: object, tooltip: str, advanced: bool = True, **fields: object
) -> io.Input:
    """An input that API prompts may leave out."""
    newer = {} if too_old() else {"advanced": advanced}
    return kind.Input(name, default=default, tooltip=tooltip, optional=True, **fields, **newer)


def choice(name: str, values: tuple[str, ...], tooltip: str, advanced: bool = True) -> io.Input:
    """The first value is the default."""
    return option(io.Combo, name, values[0], tooltip, advanced, options=list(values))
