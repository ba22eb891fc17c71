"""`run.py kernels`: compiles the Triton kernels for real cards at real models' sizes. It needs no GPU."""

from __future__ import annotations

import contextlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from .imports import import_pack

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # On the CPU, the tests switch Triton's interpreter on.
ARCHITECTURES = (80, 89, 90)


@dataclass(frozen=True)
class _Card:
    """As much of a driver as Triton asks for when it only compiles."""

    capability: int

    def get_current_device(self) -> int:
        return self.capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)


@contextlib.contextmanager
def counted_launches() -> Iterator[list[Any]]:
    from comfyui_slipstream.modules.engines.triton import operators

    with mock.patch.object(operators, "launch", wraps=operators.launch) as launch:
        yield launch.call_args_list


def main() -> None:
    """Prints a Markdown table, for the compute capabilities on the command line or for all three."""
    import triton

    import_pack()
    print("| work | kernel | card | registers | spilled bytes | widest load, bytes | compiles for another size |")
    print("| --- | --- | --- | --: | --: | --: | --: |")
    for capability in list(map(int, sys.argv[1:])) or ARCHITECTURES:
        triton.runtime.driver.set_active(_Card(capability))
        for (title, *call), (_, *resized) in zip(_calls(2, 64, 512), _calls(3, 49, 77), strict=True):
            compiled = _compiled(*call)
            added = len(_compiled(*resized).keys() - compiled.keys())
            for kernel in compiled.values():
                cells = title, kernel.name, f"sm_{capability}", *_resources(kernel), _widest_load(kernel), added
                print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _calls(batch: int, side: int, text: int) -> list[tuple[Any, ...]]:
    from comfyui_slipstream.modules.engines.triton import plain

    def half(*shape: int) -> Any:
        return torch.empty(shape, dtype=torch.float16, device="meta")

    def brain(*shape: int) -> Any:
        return half(*shape).bfloat16()

    tokens = side * side
    image, bias = half(batch, side, side, 320).permute(0, 3, 1, 2), half(320)
    rows, wide, gate = half(batch, tokens, 320), brain(batch, tokens, 3072), brain(batch, 1, 18432)[..., :3072]
    heads = [brain(batch, length, 3, 24, 128)[:, :, 0].transpose(1, 2) for length in (text, tokens)]
    joint = half(batch, 1, text + tokens, 64, 2, 2).float()
    across = [half(batch, tokens, 1536)], [half(1536)], 1e-6, 0, [batch, tokens, 12, 128]
    return [
        ("SD group norm", plain.group_norm, image, bias, half(batch, 320, 1, 1), 32, bias, bias, 1e-5, "silu"),
        ("SD convolution's end", plain.finish_conv, image, bias, image),
        ("SD layer norm", plain.layer_norm, rows, None, rows, False, bias, bias, 1e-5, None, None),
        ("SD GEGLU", plain.gated_unit, *half(batch, tokens, 2560).chunk(2, -1), "gelu"),
        ("Flux AdaLN", plain.layer_norm, wide, gate, wide, False, None, None, 1e-6, gate, gate),
        ("Flux gate", plain.gated_sum, wide, gate, wide),
        ("Flux MLP", plain.append_activated, wide, brain(batch, tokens, 21504)[..., 9216:], "gelu_tanh", 2),
        ("Flux QK-norm", plain.norm_and_rotate, heads, [brain(128)] * 2, None, 2, None, joint),
        ("Wan QK-norm", plain.norm_and_rotate, *across, half(1, tokens, 1, 64, 2, 2).float()),
    ]


def _compiled(meaning: Any, *args: Any) -> dict[str, Any]:
    from comfyui_slipstream.modules.engines.triton import operators

    kernels = []

    def compile_only(kernel: Any, grid: Any, *operands: Any, **options: Any) -> None:
        kernels.append(kernel.run(*operands, grid=grid, warmup=True, **options))

    with mock.patch.object(operators, "launch", compile_only):
        operators.OPERATORS[meaning](*args)
    assert kernels, f"No kernel suits {meaning.__name__}."
    return {kernel.hash: kernel for kernel in kernels}


def _resources(kernel: Any) -> list[str]:
    import triton

    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    return re.findall(r"\b(?:REG|STACK):(\d+)", usage)


def _widest_load(kernel: Any) -> int:
    loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.b(\d+)", kernel.asm["ptx"])
    return max(int(lanes or 1) * int(bits) // 8 for lanes, bits in loads)
