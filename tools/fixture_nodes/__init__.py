"""A second node pack for tests and benchmarks: seeded inputs, and patches shaped like other packs'."""

from __future__ import annotations

from . import inputs, loading, patches, peers, trained
from .registry import NODE_CLASS_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "inputs", "loading", "patches", "peers", "trained"]
