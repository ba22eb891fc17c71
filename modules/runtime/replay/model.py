"""What a whole model is made of at this moment: its structure, and its weights where they lie."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, MutableMapping

from torch import nn

from ...graph.blueprint import Structure, is_plain_tensor
from ...graph.errors import Uncapturable
from ...graph.fingerprint import digest
from ...graph.watch import Watch
from ..run import Host

_digests: MutableMapping[Structure, str] = weakref.WeakKeyDictionary()


class Model:
    """It lives for one run. Only the children's structures are kept longer, in `known`: they do not hold the model."""

    def __init__(self, module: nn.Module, host: Host, known: dict[nn.Module, Structure]) -> None:
        earlier = dict(known)
        known.clear()
        for child in module.children():
            known[child] = earlier[child] if child in earlier and earlier[child].holds() else Structure(child, host)
        structures = [Structure(module, host, with_children=False), *known.values()]
        self._watch = Watch()
        for structure in structures:
            self._watch.include(structure.watch)
            if structure.obstacle is not None:
                raise Uncapturable(structure.obstacle)
            if structure not in _digests:
                _digests[structure] = digest([structure.blueprint, structure.withheld])
        self._residence = host.residence(structures)
        weights = self.weights = self._residence.weights
        if not all(is_plain_tensor(weight) and weight.is_contiguous() for weight in weights):
            raise Uncapturable("it has weights of a special tensor class or layout")
        first: dict[int, int] = {}  # Layers may share a weight until a LoRA replaces one's.
        forms = tuple((first.setdefault(id(x), index), x.shape, x.dtype, x.device) for index, x in enumerate(weights))
        self.key = tuple(_digests[structure] for structure in structures), forms

    @contextlib.contextmanager
    def held(self) -> Iterator[bool]:
        """Tells whether all is as it was. If so, the weights stay in place until the exit."""
        with self._residence.held() as is_in_place:
            yield is_in_place and self._watch.holds()
