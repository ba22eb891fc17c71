"""The parts of a key that describe this installation and this machine."""

from __future__ import annotations

import functools
import platform
import re
import sys
from pathlib import Path

import torch

from ..graph.fingerprint import digest


@functools.cache
def software() -> str:
    """Includes our own source, so that a changed rewrite never meets an old graph."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return digest(
        [torch.__version__, sys.version_info[:2], sys.platform, torch.backends.mkldnn.is_available(), sources]
    )


@functools.cache
def accelerator(device: torch.device) -> str:
    return (
        f"{torch.cuda.get_device_name(device)} {torch.cuda.get_device_capability(device)}"
        if device.type == "cuda"
        else ""
    )


@functools.cache
def processor() -> str:
    """Generated code uses every instruction that the processor has."""
    cpuinfo = Path("/proc/cpuinfo")
    features = re.search(r"^(flags|Features).*", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return digest([platform.machine(), features.group() if features else platform.processor()])
