"""The compiler settings under which blocks are traced. They hold for one call, never for the process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
import torch._dynamo
import torch.fx.experimental._config as shape_config


@contextlib.contextmanager
def tracing_rules() -> Iterator[None]:
    dynamo = torch._dynamo.config.patch(
        # All blocks of a class share the limit, which is 8, and past it they would silently run eagerly.
        recompile_limit=1024,
        accumulated_recompile_limit=1 << 16,
        skip_nnmodule_hook_guards=False,  # else a hook in one block is lost in the graph that another made
        force_nn_module_property_static_shapes=False,  # the side branch's length varies
    )
    # Duck shapes would take two sizes to be equal for good because they are equal now.
    with dynamo, shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        yield
