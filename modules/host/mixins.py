"""ControlNets and VAEs have no wrappers, so our copy of one gets a subclass. The original keeps its class."""

from __future__ import annotations

import functools
from typing import Any

from ..runtime.settings import Settings


class SpedUp:
    slipstream_settings: Settings
    slipstream_node_id: str | None


def mix_in(copy: Any, mixin: type[SpedUp], settings: Settings, node_id: str | None) -> Any:
    if not isinstance(copy, mixin):
        copy.__class__ = _subclass(mixin, type(copy))
    copy.slipstream_settings, copy.slipstream_node_id = settings, node_id
    return copy


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})
