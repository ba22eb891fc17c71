"""How much of each of ComfyUI's architectures runs compiled, and how close the result is to stock's."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import tempfile
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.flop_counter import FlopCounterMode

from .architectures import ARCHITECTURES, Architecture
from .counters import Gain, Gains
from .imports import import_host, import_pack

_RUN_STEPS = 6


@dataclass(frozen=True)
class Coverage:
    errors: list[float]  # Relative L2 against stock, for each size variant.
    share: float  # Of the FLOPs in matrix products, convolutions and attention.
    first: Gain
    resized: Gain
    not_replayed: str | None  # The reason.

    @property
    def splits(self) -> list[str]:
        return self.first.splits + self.resized.splits

    @property
    def fallbacks(self) -> list[str]:
        return self.first.fallbacks + self.resized.fallbacks


def measure(architecture: Architecture, is_patched: bool = False) -> Coverage:
    """Runs on the ATen engine. Captures that are already in the cache are not counted."""
    import_host()
    import_pack()
    from comfyui_slipstream.modules.host.session import Session
    from comfyui_slipstream.modules.runtime import status
    from comfyui_slipstream.modules.runtime.settings import Settings

    model = architecture.build()

    def stock(variant: int, step: int = 0) -> list[Tensor]:
        torch.manual_seed(0)  # A VAE samples its latent.
        return architecture.call(model, variant, is_patched, step)

    def ours(variant: int) -> list[Tensor]:
        with contextlib.closing(Session(Settings("aten", "wait"), None)) as session, session.serving(model):
            return stock(variant)

    def why_not_replayed(expected: list[Tensor]) -> str | None:
        """A run that ends on the first call's inputs. A replay must give that call's very bits."""
        with contextlib.closing(Session(Settings("aten", "wait"), None)) as session, session.serving(model):
            *_, last = [stock(1, step) for step in reversed(range(_RUN_STEPS))]
        errors.append(0.0 if all(map(torch.equal, last, expected)) else math.inf)
        tally = session.summary.tally
        return None if tally.replays else tally.replay_obstacle or "it keeps changing its attributes"

    # The status lists a reason once, and entries share class names.
    with mock.patch.dict(status._reasons, fallbacks={}, splits={}), torch.inference_mode():
        gained = Gains(status.snapshot)
        with _flop_counter() as total:
            expected = stock(0)
        errors = [_error(ours(0), expected)]
        with _flop_counter() as uncompiled, _programs_uncounted():
            ours(0)
        first = gained()
        errors.append(_error(resized := ours(1), stock(1)))
        share, second = 1 - uncompiled.get_total_flops() / total.get_total_flops(), gained()
        return Coverage(errors, share, first, second, why_not_replayed(resized))


def _error(ours: list[Tensor], stock: list[Tensor]) -> float:
    errors = [(a - b).norm() / b.norm() for a, b in zip(ours, stock, strict=True)]
    return torch.stack(errors).max().item()


def _attention_flops(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * q[:-1].numel() * k[-2] * (q[-1] + v[-1])


def _flop_counter() -> FlopCounterMode:
    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    # Its tracker installs global forward hooks, under which every block runs as stock.
    counter.mod_tracker = mock.MagicMock(parents={"Global"})
    return counter


def _programs_uncounted() -> contextlib.AbstractContextManager[Any]:
    from comfyui_slipstream.modules.runtime.invocation import Invocation

    return mock.patch.object(Invocation, "_compute", _disable_current_modes()(Invocation._compute))


def _row(name: str, architecture: Architecture) -> str:
    plain = measure(architecture)
    patched = f"{measure(architecture, is_patched=True).share:.1%}" if architecture.patch else ""
    reasons = [entry.split(": ", 1)[1] for entry in plain.splits]
    reasons += [f"**failed**: {entry.split(': ', 1)[1]}" for entry in plain.fallbacks]
    cells = [name, f"{max(plain.errors):.0e}", f"{plain.share:.1%}", patched, plain.first.compiles]
    cells += [plain.resized.compiles, "; ".join(dict.fromkeys(reasons)).replace("|", r"\|"), plain.not_replayed or ""]
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    """Prints a Markdown table of the architectures on the command line, or of all."""
    print("| Architecture | Error | Compiled | With a patch | Captures | Added by a new size ", end="")
    print("| Runs as stock because | Not replayed because |\n|---|--:|--:|--:|--:|--:|---|---|")
    os.environ["SLIPSTREAM_REPLAY_SECONDS"] = "60"
    for name in sys.argv[1:] or ARCHITECTURES:
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, SLIPSTREAM_CACHE_DIR=cache):
            print(_row(name, ARCHITECTURES[name]), flush=True)
