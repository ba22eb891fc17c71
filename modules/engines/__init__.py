"""The engines that run a program."""

from __future__ import annotations

from . import kernels as kernels  # Registers the fused operators, which any engine may call.
from .aten import Aten
from .inductor import Inductor
from .interface import Engine
from .oneflow.engine import OneFlow
from .triton.engine import Triton

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (OneFlow(), Inductor(), Triton(), Aten())}
