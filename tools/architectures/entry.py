"""How a model is built and called."""

from __future__ import annotations

import copy
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..weights import random_tensor, randomise

TEXT = 64  # The width of prompts and pooled vectors, wherever a model lets it be chosen.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Inputs:
    """Seeded tensors. Variants 0 and 1 differ in batch, resolution, prompt length and frame count."""

    def __init__(self, variant: int) -> None:
        sizes = ((2, 16, 24, 7, 4), (3, 24, 32, 11, 5))[variant]
        self.batch, self.height, self.width, self.tokens, self.frames = sizes
        self._generator = torch.Generator().manual_seed(variant)

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def each(self, *shape: int) -> Tensor:
        return self.noise(self.batch, *shape)

    def image(self, channels: int, scale: float = 1) -> Tensor:
        return self.each(channels, int(self.height * scale), int(self.width * scale))

    def video(self, channels: int, scale: float = 0.5, frames: int | None = None) -> Tensor:
        return self.each(channels, frames or self.frames, int(self.height * scale), int(self.width * scale))

    def sequence(self, channels: int) -> Tensor:
        return self.each(channels, self.height * 4)

    def time(self) -> Tensor:
        return self.each().sigmoid()

    def text(self, width: int = TEXT) -> Tensor:
        return self.each(self.tokens, width)

    def mask(self) -> Tensor:
        return torch.ones(self.batch, self.tokens, dtype=torch.long)

    def ids(self) -> Tensor:
        return torch.randint(32, (self.batch, self.tokens), generator=self._generator)

    def denoise(self, latent: Any, text_width: int = TEXT, **extra: Any) -> Arguments:
        """The call that ComfyUI's sampler makes."""
        return (latent, self.time()), {"context": self.text(text_width), "transformer_options": {}, **extra}


def given(*args: Any, **kwargs: Any) -> Arguments:
    return args, kwargs


@dataclass(frozen=True)
class Architecture:
    location: str  # Of the class, below `comfy`.
    config: dict[str, Any]
    inputs: Callable[[Inputs], Arguments]
    method: str = "__call__"
    is_named: bool = False
    unused: tuple[str, ...] = ()  # Large parts of a fixed size that the call never reaches.
    patch: Callable[[], dict[str, Any]] | None = None  # Makes the `transformer_options` of an adapter on every block.

    def build(self) -> nn.Module:
        model_class = pkgutil.resolve_name(f"comfy.{self.location}")
        config = copy.deepcopy(self.config)  # The UNet empties its lists.
        if "operations" in _parameter_names(model_class):
            config.update(operations=pkgutil.resolve_name("comfy.ops:disable_weight_init"), dtype=torch.float32)
        was_deterministic = torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(True)  # `torch.empty` then gives NaN, which marks a checkpoint's buffers.
        try:
            model = model_class(**config)
        finally:
            torch.use_deterministic_algorithms(was_deterministic)
        for name in self.unused:
            delattr(model, name)
        for name, buffer in model.named_buffers():
            if buffer.isnan().any():
                buffer.copy_(random_tensor(name, buffer.shape, 0))
        return randomise(model)

    def call(self, model: nn.Module, variant: int, is_patched: bool = False, step: int = 0) -> list[Tensor]:
        """Makes the inputs afresh, because some models write to them. `step` changes the latent and the time."""
        args, kwargs = self.inputs(Inputs(variant))
        for leaf in tree_leaves((args, kwargs))[:2]:
            if isinstance(leaf, Tensor) and leaf.is_floating_point():
                leaf.mul_(1 - step / 20)
        if is_patched and self.patch is not None:
            # As the model node's wrapper does. Outside a session it changes nothing.
            route = pkgutil.resolve_name("comfyui_slipstream.modules.host.attention:with_routed_attention")
            kwargs["transformer_options"] = route(self.patch())
        result = getattr(model, self.method)(*args, **kwargs)
        return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def _parameter_names(model_class: type) -> Iterator[str]:
    for base in model_class.__mro__:
        yield from inspect.signature(base.__init__).parameters  # type: ignore[misc]
