"""What only a whole call shows: layout changes that cancel, and work that is the same at every step.

Neither changes a bit of the result, so it makes no difference at which step a replay takes over.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from ...engines.kernels import memory
from .tape import Routine, Step, Tape

aten = torch.ops.aten
_REORDER = memory.in_order.__wrapped__  # type: ignore[attr-defined]
# They give the same values from any layout.
_BLIND_TO_LAYOUT = (aten.add.Tensor, aten.add_.Tensor, aten.cat.default)


@dataclass(frozen=True)
class Stages:
    once: Routine  # Its outputs are the hoisted tensors.
    each: Routine


def tidied(tape: Tape) -> Tape:
    """A block's result is not put in stock's layout if only other blocks see it. They each ask for their own."""
    readers = collections.defaultdict(list)
    for step in tape.steps:
        for slot in step.reads:
            readers[slot].append(step)
    last_reader = {tape.owners[slot]: step for step in tape.steps for slot in step.reads}
    returned = {tape.owners[slot] for slot in tape.outputs}
    is_unseen: dict[int | None, bool] = {None: True}
    for step in reversed(tape.steps):
        for slot in step.made:
            is_unseen[slot] = slot not in tape.outputs and all(
                reader.function is _REORDER or (reader.function in _BLIND_TO_LAYOUT and is_unseen[reader.results[0]])
                for reader in readers[slot]
            )

    steps, owners = [], list(tape.owners)
    for step in tape.steps:
        if step.function is _REORDER:
            source, result = tape.owners[step.reads[0]], step.made[0]
            # What is written to the copy would show in the source, so nobody may look there again.
            is_last_look = source >= tape.leaf_count and source not in returned and last_reader[source] is step
            if is_last_look and is_unseen[result] and tape.owners[result] == result:
                step = dataclasses.replace(step, function=_as_it_lies)
            owners[result] = source  # Any of them may now find that it has nothing to copy.
        steps.append(step)
    for slot, owner in enumerate(owners):
        owners[slot] = owners[owner]
    merged = dataclasses.replace(tape, steps=steps, owners=owners)
    return dataclasses.replace(merged, steps=_needed(merged, tape.outputs, ()))


def staged(tape: Tape, steady_inputs: Collection[int], max_bytes: int) -> Stages:
    """Hoists what follows from the weights and the steady inputs alone, as far as `max_bytes` can hold it."""
    varying = _following(tape, set(range(tape.input_count)) - set(steady_inputs))
    wanted = {
        tape.owners[slot]
        for step in tape.steps
        if any(tape.owners[changed] in varying for changed in step.changes)
        for slot in step.reads
    }
    wanted -= {*varying, *range(tape.leaf_count), *(tape.owners[slot] for slot in tape.outputs), *_read_early(tape)}
    # A mere copy of a weight saves the least for its size.
    from_inputs = _following(tape, set(steady_inputs))
    hoisted = set()
    for owner in sorted(wanted, key=lambda owner: (owner not in from_inputs, tape.sizes[owner], owner)):
        if tape.sizes[owner] <= max_bytes:
            max_bytes -= tape.sizes[owner]
            hoisted.add(owner)
    each = Routine(_needed(tape, tape.outputs, hoisted), tape.outputs)
    kept = sorted(slot for slot in each.needs if slot >= tape.leaf_count)
    return Stages(Routine(_needed(tape, kept, ()), kept), each)


def _as_it_lies(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return tensor


def _following(tape: Tape, sources: set[int]) -> set[int]:
    """The memory whose content depends on `sources`. A late write taints the earlier readers too."""
    found, count = set(sources), -1
    while count < (count := len(found)):
        for step in tape.steps:
            if any(tape.owners[slot] in found for slot in step.reads):
                found.update(tape.owners[slot] for slot in step.changes)
    return found


def _read_early(tape: Tape) -> set[int]:
    """The memory that is read before its last write. Hoisted, it would show that reader its final content."""
    read: set[int] = set()
    found = set()
    for step in tape.steps:
        found |= read & {tape.owners[slot] for slot in step.writes}
        read |= {tape.owners[slot] for slot in step.reads} - {tape.owners[slot] for slot in step.changes}
    return found


def _needed(tape: Tape, outputs: Sequence[int], given: Collection[int]) -> list[Step]:
    """The steps that `outputs` come from, apart from those that fill the memory in `given`."""
    slots = {slot for slot in outputs if tape.owners[slot] not in given}
    memories = {tape.owners[slot] for slot in slots}
    steps = []
    for step in reversed(tape.steps):
        if not slots.isdisjoint(step.results) or any(tape.owners[slot] in memories for slot in step.writes):
            results = tuple(None if slot is None or tape.owners[slot] in given else slot for slot in step.results)
            steps.append(step if results == step.results else dataclasses.replace(step, results=results))
            fresh = [slot for slot in step.reads if tape.owners[slot] not in given]
            slots.update(fresh)
            memories.update(tape.owners[slot] for slot in fresh)
    return steps[::-1]
