"""Marks a function that a recording takes as one step, since torch's dispatcher cannot see all that it does."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class _Listener(threading.local):
    # Gets the function, its arguments and its keywords, and makes the call.
    record: Callable[[Any, Any, Any], Any] | None = None


listener = _Listener()


def opaque(function: F) -> F:
    """It must write to no argument, and take and give tensors alone or in flat lists."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        record = listener.record
        return function(*args, **kwargs) if record is None else record(function, args, kwargs)

    return cast(F, call)
