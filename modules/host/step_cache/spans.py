"""Finds the blocks that may be skipped, by the model's structure."""

from __future__ import annotations

from typing import Any

from torch import nn

# A smaller stack, such as a text refiner, always runs.
_MIN_SHARE = 0.15


# Blocks that run in a row. Only what the last one returns is used after them.
Span = tuple[nn.Module, ...]


def find_spans(model: nn.Module) -> list[Span]:
    if all(isinstance(getattr(model, name, None), nn.ModuleList) for name in ("input_blocks", "output_blocks")):
        unet: dict[str, Any] = dict(model.named_children())
        stages = [*unet["input_blocks"][1:], unet.get("middle_block", []), *unet["output_blocks"][:-1]]
        return [tuple(layer for stage in stages for layer in stage)]
    stacks = _stacks(model)
    sizes = [sum(weight.numel() for block in stack for weight in block.parameters()) for stack in stacks]
    major = [stack for stack, size in zip(stacks, sizes, strict=True) if size >= _MIN_SHARE * sum(sizes)]
    # The very first block always runs: how its result moves tells how the others' would.
    return [tuple(stack if index else stack[1:]) for index, stack in enumerate(major)]


def _stacks(module: nn.Module) -> list[list[nn.Module]]:
    children = list(module.children())
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    if is_list and len(children) > 1 and all(_is_block(child) for child in children):
        return [children]
    return [stack for child in children for stack in _stacks(child)]


def _is_block(module: nn.Module) -> bool:
    return bool(module._modules) and type(module).forward is not nn.Module.forward
