"""Ways of holding weights that a CPU server never chooses by itself."""

from __future__ import annotations

from typing import Any

import comfy.model_patcher
import comfy.ops
import comfy.sd
import folder_paths
import torch

from .registry import fixture


def _load(name: str, **model_options: Any) -> Any:
    path = folder_paths.get_full_path_or_raise("checkpoints", name)
    return comfy.sd.load_diffusion_model(path, model_options=model_options)


@fixture("LoadAs", "MODEL")
def _load_as(name: str, stored: str, computed: str = "") -> Any:
    model = _load(name, dtype=getattr(torch, stored))
    if computed:
        model.set_model_compute_dtype(getattr(torch, computed))
    return model


class _LowVramPatcher(comfy.model_patcher.ModelPatcher):
    def load(self, device_to: Any = None, lowvram_model_memory: int = 0, *args: Any, **kwargs: Any) -> None:
        super().load(device_to, self.model_size() // 3)


@fixture("LoadLowVram", "MODEL")
def _load_low_vram(name: str) -> Any:
    """The host's own partial load: most layers keep unpatched weights, and apply LoRAs at each call."""
    model = _load(name)
    model.__class__ = _LowVramPatcher
    return model


@fixture("LoadInPlace", "MODEL")
def _load_in_place(name: str) -> Any:
    model = _load(name)
    model.weight_inplace_update = True
    return model


@fixture("WeightWrapper", "MODEL")
def _weight_wrapper(model: Any, key: str, gain: float) -> Any:
    patched = model.clone()
    patched.add_weight_wrapper(f"diffusion_model.{key}", lambda weight: weight * gain)
    return patched


class _Packed(torch.Tensor):
    """Holds its values negated, so that anyone who reads it as a plain tensor gets a wrong result."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def detach(self) -> Any:
        return self


class _PackedOperations(comfy.ops.manual_cast):
    class Linear(comfy.ops.manual_cast.Linear):
        def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
            super()._load_from_state_dict(state, prefix, *args)
            self._parameters["weight"] = (-self.weight.detach()).as_subclass(_Packed)

        def forward_comfy_cast_weights(self, x: Any) -> Any:
            weight = -self.weight.as_subclass(torch.Tensor).to(x)
            for function in self.weight_function:
                weight = function(weight)
            return torch.nn.functional.linear(x, weight, None if self.bias is None else self.bias.to(x))


class _AlwaysCastingPatcher(comfy.model_patcher.ModelPatcher):
    def load(self, device_to: Any = None, *args: Any, **kwargs: Any) -> None:
        super().load(device_to, 1)


@fixture("LoadPacked", "MODEL")
def _load_packed(name: str) -> Any:
    """As GGUF loaders: its own tensor class and linear layer, with LoRAs applied after unpacking."""
    model = _load(name, custom_operations=_PackedOperations)
    model.__class__ = _AlwaysCastingPatcher
    return model
