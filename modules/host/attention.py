"""Makes attention one operator in a capture, and keeps attention patches from spoiling other blocks."""

from __future__ import annotations

from typing import Any

from comfy.ldm.modules import attention
from comfy.ldm.modules.diffusionmodules import model as vae_layers
from torch import nn

from ..graph.blueprint import Inline
from ..graph.errors import Uncapturable

# This module looks a block's position up in the tables that `_own_replacements` has emptied.
BLIND_MODULES = frozenset({attention.__name__})
_EXACT = frozenset(f"attention_{name}" for name in ("basic", "sub_quad", "split", "pytorch", "xformers", "flash"))
_REPLACEMENT_TABLES = ("attn1", "attn2")
# SpatialTransformer sets these before anything reads them.
_OVERWRITTEN = ("activations_shape", "block_index")


def _fused_attention(chosen: Any, *args: Any, **kwargs: Any) -> Any:
    if chosen.__name__ not in _EXACT or chosen.__module__ != attention.__name__:
        raise Uncapturable(f"it uses {chosen.__name__}, which is not plain attention")
    return attention.attention_pytorch(*args, **kwargs)


_OVERRIDE = Inline(_fused_attention)


def options_for_capture(module: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    shown = {"optimized_attention_override": _OVERRIDE, **options}
    if type(module) is attention.SpatialTransformer:
        for name in _OVERWRITTEN:
            shown.pop(name, None)
    tables = options.get("patches_replace") or {}
    has_replacements = any(tables.get(name) for name in _REPLACEMENT_TABLES)
    if has_replacements and any(isinstance(part, attention.BasicTransformerBlock) for part in module.modules()):
        if _own_replacements(module, options):
            raise Uncapturable("a patch replaces its attention")
        shown["patches_replace"] = {name: table for name, table in tables.items() if name not in _REPLACEMENT_TABLES}
    return shown


def attributes_for_capture(attributes: dict[str, Any]) -> dict[str, Any]:
    """A VAE's attention is an attribute. The sliced one cuts its work by free memory."""
    if attributes.get("optimized_attention") in (vae_layers.normal_attention, vae_layers.xformers_attention):
        return {**attributes, "optimized_attention": vae_layers.pytorch_attention}
    return attributes


def _own_replacements(module: nn.Module, options: dict[str, Any]) -> list[Any]:
    block = options.get("block")
    places = [place for name in _REPLACEMENT_TABLES for place in options["patches_replace"].get(name) or ()]
    if block is None:
        return [place for place in places if place is None]
    if isinstance(module, attention.BasicTransformerBlock):
        return [place for place in places if place in (block, (*block[:2], options.get("block_index", 0)))]
    return [place for place in places if isinstance(place, tuple) and place[:2] == tuple(block[:2])]
