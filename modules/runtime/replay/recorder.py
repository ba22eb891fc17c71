"""Writes a tape of a real call. The call itself is never disturbed: an obstacle only ends the recording."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from ...engines.opaque import listener
from ...graph.blueprint import is_plain_tensor
from ...graph.errors import Uncapturable
from .tape import Slot, Slots, Step, Tape, listed

aten = torch.ops.aten
_MAX_STEPS = 50_000
_MAX_LITERAL_ELEMENTS = 1024
_DATA_DEPENDENT = "its control flow or sizes depend on the values in a tensor"


class Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.is_in_step = False
        self._obstacle: str | None = None
        self._steps: list[Step] = []
        self._slots: Any = WeakIdKeyDictionary()  # Weak, so that the call needs no more memory than usual.
        self._owners: list[int] = []
        self._sizes: list[int] = []
        self._devices: list[torch.device] = []
        for leaf in (*inputs, *weights):
            self._number(leaf, None)
        self._counts = len(inputs), len(self._owners)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo for it, which takes seconds.

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        listener.record = self._record_opaque
        try:
            with self:
                yield
        finally:
            listener.record = None

    def tape(self, outputs: Sequence[Tensor]) -> Tape:
        if self._obstacle is not None:
            raise Uncapturable(self._obstacle)
        slots = [self._slot(output) for output in outputs]
        if any(self._owners[slot] < self._counts[1] for slot in slots):
            raise Uncapturable("it returns a view of an argument or a weight")
        return Tape(self._steps, list(slots), *self._counts, self._owners, self._sizes, self._devices)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is aten.sym_size.int:
            return operator(*args)
        return self._record(operator, args, kwargs or {})

    def _record_opaque(self, function: Any, args: Any, kwargs: Any) -> Any:
        with _disable_current_modes():
            return self._record(function, args, kwargs)

    def _record(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_in_step:
            return function(*args, **kwargs)
        self.is_in_step = True
        try:
            made = function(*args, **kwargs)
            return made if self._obstacle else self._write_down(function, args, kwargs, made)
        except Uncapturable as obstacle:
            self._obstacle = str(obstacle)
            return made
        except Exception:  # The model may catch it, and go on with half a write.
            self._obstacle = "one of its operators raised an error"
            raise
        finally:
            self.is_in_step = False

    def _write_down(self, function: Any, args: Any, kwargs: dict[str, Any], made: Any) -> Any:
        if len(self._steps) > _MAX_STEPS:
            raise Uncapturable(f"it takes more than {_MAX_STEPS} operations")
        if function is aten.lift_fresh.default and made.numel() <= _MAX_LITERAL_ELEMENTS:  # torch.tensor([...])
            self._steps.append(Step(made.clone().clone, (), {}, (), (), (self._number(made, None),)))
            return made
        operands = _tensors([*args, *kwargs.values()])
        reads = tuple(map(self._slot, operands))
        writes: tuple[int, ...] = ()
        if isinstance(function, torch._ops.OpOverload):
            _require_repeatable(function, args, kwargs, operands, made)
            given = [args[index] if index < len(args) else kwargs.get(name) for index, name in _written(function)]
            writes = tuple(map(self._slot, _tensors(given)))
            if any(self._owners[slot] < self._counts[1] for slot in writes):
                raise Uncapturable("it writes to an argument or a weight")
        else:  # On replay it may copy what it hands back here, so the two need a number each.
            results = [x.detach() if any(x is operand for operand in operands) else x for x in listed(made)]
            made = results if isinstance(made, tuple | list) else results[0]
        memories = {x.untyped_storage()._cdata: self._owners[slot] for x, slot in zip(operands, reads, strict=True)}
        numbers = tuple(self._result(x, memories) for x in listed(made))
        if writes or any(number is not None for number in numbers):
            named = {name: self._template(value) for name, value in kwargs.items()}
            self._steps.append(Step(function, tuple(map(self._template, args)), named, reads, writes, numbers))
        return made

    def _result(self, value: Any, memories: dict[int, int]) -> int | None:
        if not isinstance(value, Tensor) or value in self._slots:
            return None
        if not is_plain_tensor(value):
            raise Uncapturable(f"it makes a {type(value).__name__}, not a plain tensor")
        memory = value.untyped_storage()._cdata
        number = self._number(value, memories.get(memory))
        memories.setdefault(memory, number)
        return number

    def _number(self, tensor: Tensor, owner: int | None) -> int:
        number = len(self._owners)
        self._slots.setdefault(tensor, number)
        self._owners.append(number if owner is None else owner)
        self._sizes.append(tensor.numel() * tensor.element_size() if owner is None else self._sizes[owner])
        self._devices.append(tensor.device)
        return number

    def _slot(self, tensor: Tensor) -> Slot:
        number = self._slots.get(tensor)
        if number is None:
            raise Uncapturable("it uses a tensor that is neither an argument nor a weight on the device")
        return Slot(number)

    def _template(self, value: Any) -> Any:
        if isinstance(value, tuple | list) and any(isinstance(item, Tensor) for item in value):
            return Slots(map(self._template, value))
        return self._slot(value) if isinstance(value, Tensor) else value


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [item for value in values for item in listed(value) if isinstance(item, Tensor)]


@functools.cache
def _written(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments)
    return [(index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write]


def _require_repeatable(operator: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor], made: Any) -> None:
    """Python saw this step's sizes and numbers, and the tape follows what it made of them."""
    tags = operator.tags
    if torch.Tag.nondeterministic_seeded in tags and _draws_noise(operator, args, kwargs):
        raise Uncapturable("it draws random numbers")
    first = next(iter(listed(made)), None)
    is_all_floating = all(isinstance(x, Tensor) and x.is_floating_point() for x in (*operands, first))
    if operands and torch.Tag.pointwise not in tags and (torch.Tag.dynamic_output_shape in tags or not is_all_floating):
        # A meta tensor has no values, so whatever works on one does not depend on them.
        args, kwargs = pytree.tree_map(_without_values, (args, kwargs))
        try:
            operator(*args, **kwargs)
        except Exception:
            raise Uncapturable(_DATA_DEPENDENT) from None


def _draws_noise(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Attention and dropout are tagged for what they may do. ComfyUI's ControlNets train, with a rate of 0."""
    names = {each.name: each.default_value for each in operator._schema.arguments}
    given = names | dict(zip(names, args, strict=False)) | kwargs
    if "train" in given and "p" in given:
        return given["train"] is not False and given["p"] != 0
    return given.get("dropout_p") != 0


def _without_values(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value
