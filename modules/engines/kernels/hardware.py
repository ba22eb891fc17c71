"""Which lower precisions this machine has instructions for."""

from __future__ import annotations

import functools

import torch

# Without these, oneDNN emulates bfloat16 slowly, and its 8-bit sums overflow.
_INSTRUCTIONS = {"fast": ("avx512_bf16", "amx_bf16"), "8bit": ("avx512_vnni", "avx_vnni", "amx_int8")}


@functools.cache
def cpu_has(precision: str) -> bool:
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return torch.backends.mkldnn.is_available() and any(capabilities.get(name) for name in _INSTRUCTIONS[precision])


def lacks(precision: str, device: torch.device) -> str | None:
    """Why it cannot help on this device."""
    if device.type == "cpu":
        return None if cpu_has(precision) else f"torch finds none of {', '.join(_INSTRUCTIONS[precision])} on this CPU"
    if device.type != "cuda" or torch.version.hip:
        return "it needs an x86 CPU or an NVIDIA card"
    if precision == "8bit":
        return None if torch.cuda.get_device_capability(device) >= (8, 0) else "it needs an RTX 30 series card or newer"
    is_geforce = "GeForce" in torch.cuda.get_device_name(device)
    return None if is_geforce else "only GeForce cards are faster with fp16 accumulation"
