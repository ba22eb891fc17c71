"""Stand-ins for an IP-Adapter on every block, through the nearest hook that each family has."""

from __future__ import annotations

import functools
import itertools
import pkgutil
from typing import Any

from torch import Tensor

from .entry import Inputs

Options = dict[str, Any]
_IMAGE_TOKENS = 4


class _Adapter:
    """Like real adapters, it is an object that holds tensors and reads the sigma as a Python number."""

    def __init__(self) -> None:
        self._tokens = Inputs(0).noise(1, _IMAGE_TOKENS, 1024)

    def _image(self, like: Tensor) -> Tensor:
        return self._tokens[..., : like.shape[-1]].repeat(like.shape[0], 1, 1)

    def _strength(self, options: Options) -> float:
        return 0.5 if options["sigmas"].item() < 100 else 0

    def cross_attention(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        attend = functools.partial(
            pkgutil.resolve_name("comfy.ldm.modules.attention:optimized_attention"), heads=options["n_heads"]
        )
        return attend(q, k, v) + self._strength(options) * attend(q, self._image(k), self._image(v))

    def before_attention(self, q: Tensor, k: Tensor, v: Tensor, extra_options: Options, **_: Any) -> Options:
        return {"v": v + self._strength(extra_options) * self._tokens[0, 0, : v.shape[-1]]}

    def after_attention(self, values: Options) -> Tensor:
        return values["x"] + self._strength(values["transformer_options"]) * self._image(values["x"])[:, :1]

    def after_block(self, values: Options) -> Options:
        return {**values, "img": values["img"] + 0.5 * self._image(values["img"])[:, :1]}

    def around_block(self, values: Options, extra: Options) -> Options:
        return self.after_block(extra["original_block"](values))


def _options(**entries: Any) -> Options:
    return {"sigmas": Inputs(0).time()[:1], **entries}


def replaced_cross_attention() -> Options:
    places = itertools.product(("input", "middle", "output"), range(12), range(4))
    return _options(patches_replace={"attn2": dict.fromkeys(places, _Adapter().cross_attention)})


def replaced_blocks() -> Options:
    return _options(patches_replace={"dit": {("double_block", i): _Adapter().around_block for i in range(8)}})


def before_attention() -> Options:
    return _options(patches={"attn1_patch": [_Adapter().before_attention]})


def after_cross_attention() -> Options:
    return _options(patches={"attn2_patch": [_Adapter().after_attention]})


def after_blocks() -> Options:
    return _options(patches={"double_block": [_Adapter().after_block]})
