"""Makes attention one operator in a capture, and keeps attention patches from spoiling other blocks."""

from __future__ import annotations

import functools
from typing import Any

from comfy.ldm.modules import attention
from comfy.ldm.modules.diffusionmodules import model as vae_layers
from torch import Tensor, nn

from ..graph.blueprint import Inline
from ..graph.errors import Uncapturable
from ..runtime.region import Region
from ..runtime.run import current

# This module looks a block's position up in the tables that `_own_replacements` has emptied.
BLIND_MODULES = frozenset({attention.__name__})
_EXACT = frozenset(f"attention_{name}" for name in ("basic", "sub_quad", "split", "pytorch", "xformers", "flash"))
_LAYOUT_ARGUMENTS = ("skip_reshape", "skip_output_reshape")
_PLAIN_ARGUMENTS = {
    "q",
    "k",
    "v",
    "heads",
    "attn_precision",
    "transformer_options",
    "_inside_attn_wrapper",
    *_LAYOUT_ARGUMENTS,
}
_REPLACEMENT_TABLES = ("attn1", "attn2")
_OVERRIDE_KEY = "optimized_attention_override"
# SpatialTransformer sets these before anything reads them.
_OVERWRITTEN = ("activations_shape", "block_index")


def _is_exact(function: Any) -> bool:
    return getattr(function, "__name__", "") in _EXACT and function.__module__ == attention.__name__


def _fused_attention(chosen: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_exact(chosen):
        raise Uncapturable(f"it uses {chosen.__name__}, which is not plain attention")
    return attention.attention_pytorch(*args, **kwargs)


_OVERRIDE = Inline(_fused_attention)


class _Attention(nn.Module):
    def __init__(self, heads: int, skip_reshape: bool = False, skip_output_reshape: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.layout = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention.attention_pytorch(q, k, v, self.heads, **self.layout)


@functools.cache
def _attention_region(heads: int, **layout: bool) -> Region:
    return Region(_Attention(heads, **layout), "attention")


def _routed(chosen: Any, *args: Any, **kwargs: Any) -> Any:
    """In a block that a patch has split, attention is a region of its own. A GPU has nothing to gain by it."""
    given = dict(zip(("q", "k", "v", "heads", "mask"), args, strict=False)) | kwargs
    is_plain = len(args) <= 5 and all(name in _PLAIN_ARGUMENTS or value is None for name, value in given.items())
    if current.run is None or not (is_plain and _is_exact(chosen) and getattr(given.get("q"), "is_cpu", False)):
        return chosen(*args, **kwargs)
    layout = {name: given[name] for name in _LAYOUT_ARGUMENTS if name in given}
    return _attention_region(given["heads"], **layout)(given["q"], given["k"], given["v"])


def with_routed_attention(options: dict[str, Any]) -> dict[str, Any]:
    """Another pack's override stays in charge, and gets ours as the attention to call."""
    theirs = options.get(_OVERRIDE_KEY)

    def chained(chosen: Any, *args: Any, **kwargs: Any) -> Any:
        return options[_OVERRIDE_KEY](functools.wraps(chosen)(functools.partial(_routed, chosen)), *args, **kwargs)

    return {**options, _OVERRIDE_KEY: _routed if theirs is None else chained}


def options_for_capture(module: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    shown = dict(options)
    if options.get(_OVERRIDE_KEY, _routed) is _routed:
        shown[_OVERRIDE_KEY] = _OVERRIDE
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


def options_for_replay(options: dict[str, Any]) -> dict[str, Any]:
    return {**options, _OVERRIDE_KEY: "ours"} if options.get(_OVERRIDE_KEY) is _routed else options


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
