"""The disk cache. It holds no weights and no prompts."""

from __future__ import annotations

from .entries import Store

__all__ = ["Store"]
