"""A whole model's weights, for as long as they stay where they are."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor

from ..graph.blueprint import Structure
from ..graph.watch import Watch


class Residence:
    def __init__(self, structures: Sequence[Structure]) -> None:
        self.watch = Watch()
        self.weights = [weight for structure in structures for weight in structure.weights()]
        self._own = list(self.weights)
        self._addresses = list(map(Tensor.data_ptr, self._own))  # `Module.to` keeps the object and moves the memory.
        for structure in structures:
            for owner, key in structure.slots:
                self.watch.entry(owner, key)

    @contextlib.contextmanager
    def held(self) -> Iterator[bool]:
        """Tells whether `weights` are still what the model computes with. If so, they stay until the exit."""
        yield self.watch.holds() and list(map(Tensor.data_ptr, self._own)) == self._addresses
