"""ComfyUI's own layers, whose real weights may be elsewhere: offloaded, in 8 bits, or waiting for a LoRA."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from ..graph.blueprint import Structure, is_plain_tensor
from ..graph.errors import Uncapturable

# What the host's loaders write on layers. None of it matters once the weights are in hand.
_BOOKKEEPING = re.compile(
    r"(prev_)?comfy_(\w*cast_weights|patched_weights|need_lazy_init_bias)|(weight|bias)(_lowvram)?_function"
    r"|\w+_comfy_model_dtype|_v(_\w+)?|_prefetch|_pins?(_\w+)?|seed_key"
)
_LAYER_NAMES = "Linear Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d GroupNorm LayerNorm RMSNorm"
# Each of these fetches weight and bias with `cast_bias_weight`, and calls one torch function.
_PLAIN_CASTS = frozenset(
    getattr(comfy.ops.disable_weight_init, name).forward_comfy_cast_weights for name in _LAYER_NAMES.split()
)


def lends_weights(layer: nn.Module) -> bool:
    if _is_mixed_precision_linear(layer):
        return bool(getattr(layer, "layout_type", None) is None or layer._full_precision_mm)
    return getattr(type(layer), "forward_comfy_cast_weights", None) in _PLAIN_CASTS


def attributes_for_capture(layer: nn.Module, attributes: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in attributes.items() if not _BOOKKEEPING.fullmatch(name)}
    if lends_weights(layer):
        return {**kept, "comfy_cast_weights": True}  # One graph, however the model is loaded.
    if not isinstance(layer, comfy.ops.CastWeightBiasOp):
        return kept
    is_8_bit = any(weight is not None and weight.dtype.itemsize == 1 for weight in layer._parameters.values())
    if is_8_bit or _has_functions(layer) or "_v" in attributes or "prev_comfy_cast_weights" in attributes:
        raise Uncapturable(f"its {type(layer).__qualname__.rpartition('<locals>.')[2]} prepares its own weights")
    return {
        **kept,
        **{
            name: attributes[name]
            for name in attributes.keys() & {"comfy_cast_weights", "weight_function", "bias_function"}
        },
    }


@contextlib.contextmanager
def real_weights(structure: Structure, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Under low or dynamic VRAM, `.weight` lacks its LoRA. Only `cast_bias_weight` gives the real one."""
    weights = structure.weights()
    casting = [(layer, slots) for layer, slots in structure.lenders if "weight" in slots and _casts(layer)]
    activation = next((tensor for tensor in inputs if tensor.is_floating_point() and tensor.numel()), None)
    if casting and activation is None:
        raise Uncapturable("its weights are cast on the fly, and no argument shows to what")
    with contextlib.ExitStack() as held:
        for layer, slots in casting:
            assert activation is not None
            for name, tensor in zip(("weight", "bias"), _fetch(layer, activation, held), strict=True):
                if name in slots:
                    weights[slots[name]] = tensor
        if not all(map(is_plain_tensor, weights)):
            raise Uncapturable("it has weights of a special tensor class")
        yield weights


def _fetch(layer: Any, activation: Tensor, held: contextlib.ExitStack) -> Sequence[Any]:
    stored = layer._parameters["weight"]
    if not (is_plain_tensor(stored) or _is_mixed_precision_linear(layer)):
        raise Uncapturable(f"it has weights of the class {type(stored).__name__}")
    # A layer kept in float32 inside a half-precision model must not be rounded on the way.
    kept_as = vars(layer).get("weight_comfy_model_dtype") or stored.dtype
    dtype = torch.float32 if kept_as == torch.float32 else activation.dtype
    cast = comfy.ops.cast_bias_weight(layer, dtype=dtype, bias_dtype=dtype, device=activation.device, offloadable=True)
    tensors = [x if x is None or is_plain_tensor(x) else x.dequantize() for x in cast[:2]]
    stream, resident_device, _ = cast[2] or (None, None, None)
    if stream is None or isinstance(resident_device, torch.device):
        held.callback(comfy.ops.uncast_bias_weight, layer, *cast)
        return tensors
    # Streamed weights share a few buffers, so the next layer's would overwrite these.
    copies = [x if x is None else x.clone() for x in tensors]
    comfy.ops.uncast_bias_weight(layer, *cast)
    return copies


def _casts(layer: nn.Module) -> bool:
    return bool(layer.comfy_cast_weights) or _has_functions(layer) or _is_mixed_precision_linear(layer)


def _has_functions(layer: nn.Module) -> bool:
    return bool(layer.weight_function or layer.bias_function)


def _is_mixed_precision_linear(layer: nn.Module) -> bool:
    cls = type(layer)
    return cls.__module__ == "comfy.ops" and cls.__qualname__.endswith("MixedPrecisionOps.Linear")
