"""Where ComfyUI keeps a model's weights between calls. Under dynamic VRAM they lie in pages that it may take back."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

from ..graph.blueprint import Structure, is_plain_tensor
from ..graph.errors import Uncapturable
from ..runtime.residence import Residence

# The address space's owner, an address and a size, as `comfy_aimdo` gives them out.
Range = tuple[Any, int, int]
_MAX_GAP = 1 << 20


class ComfyResidence(Residence):
    def __init__(self, structures: Sequence[Structure]) -> None:
        if not all(is_plain_tensor(weight) for structure in structures for weight in structure.weights()):
            raise Uncapturable("its weights are quantised")
        super().__init__(structures)
        ranges: list[Any] = []
        first = 0
        for structure in structures:
            for layer, slots in structure.lenders:
                self._require_no_functions(layer)
                if self._is_paged_in(layer):
                    ranges.append(layer._v)
                    for name in slots.keys() & {"weight", "bias"}:
                        self.watch.entry(vars(layer), f"_v_{name}")
                        self.weights[first + slots[name]] = getattr(layer, f"_v_{name}")
            first += len(structure.slots)
        self._signatures = [(joined, _signature(joined)) for joined in _joined(ranges)]

    @contextlib.contextmanager
    def held(self) -> Iterator[bool]:
        with super().held() as is_in_place, contextlib.ExitStack() as pins:
            yield is_in_place and all(_is_same(pins.enter_context(_pinned(r)), known) for r, known in self._signatures)

    def _require_no_functions(self, layer: Any) -> None:
        for name in ("weight_function", "bias_function"):
            if getattr(layer, name):
                raise Uncapturable("a LoRA or a wrapper is applied to its weights at each call")
            self.watch.attribute(layer, name)
            self.watch.members(getattr(layer, name))

    def _is_paged_in(self, layer: Any) -> bool:
        """Then its LoRA has been applied there. ComfyUI clears the signature when the LoRA changes."""
        if "_v" not in vars(layer):
            return False
        self.watch.entry(vars(layer), "_v_signature")
        return layer._v_signature is not None and _is_same(_signature(layer._v), layer._v_signature)


def _joined(ranges: list[Range]) -> list[Range]:
    """Layers lie back to back, so a call can pin them in a few ranges, where ComfyUI pins each by itself."""
    result: list[Range] = []
    for space, start, size in sorted(ranges, key=lambda each: each[1]):
        if result and result[-1][0] is space and start - sum(result[-1][1:]) <= _MAX_GAP:
            result[-1] = space, result[-1][1], start + size - result[-1][1]
        else:
            result.append((space, start, size))
    return result


@contextlib.contextmanager
def _pinned(pages: Range) -> Iterator[Any]:
    """Gives the pages' signature, which changes when one is mapped anew. None if they do not fit."""
    vbar = importlib.import_module("comfy_aimdo.model_vbar")
    signature = vbar.vbar_fault(pages)
    try:
        yield signature
    finally:
        if signature is not None:
            vbar.vbar_unpin(pages)


def _signature(pages: Range) -> Any:
    with _pinned(pages) as signature:
        return signature


def _is_same(signature: Any, known: Any) -> bool:
    return signature is not None and known is not None and bytes(signature) == bytes(known)
