"""Add methods to a patcher's class."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from comfy.patcher_extension import CallbacksMP

from ..protocols import Patcher

# The base of a mixin, so that it is checked as the patcher that it will be part of. Its file turns off
# `safe-super`, as `super()` reaches the host's method and not the protocol's empty one.
if TYPE_CHECKING:
    PatcherMixin = Patcher
else:
    PatcherMixin = object


def mix_in(patcher: Patcher, mixin: type, key: str) -> None:
    """For its clones too: the host makes some of those from its own class. `key` names the callback."""

    def on_clone(source: Patcher | None, clone: Patcher) -> None:
        if not isinstance(clone, mixin):
            clone.__class__ = _mixed(mixin, clone.__class__)

    on_clone(None, patcher)
    patcher.remove_callbacks_with_key(CallbacksMP.ON_CLONE, key)
    patcher.add_callback_with_key(CallbacksMP.ON_CLONE, key, on_clone)


@functools.cache
def _mixed(mixin: type, cls: type) -> type:
    return type(cls.__name__, (mixin, cls), {})
