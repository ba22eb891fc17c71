"""Samples once as stock and once sped up, and measures the difference."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import nodes
import torch
from torch import Tensor

from . import activity

_SSIM_WINDOW = 11
_DIFFERENCE_GAIN = 8
# Not per thread, since a run may use several. ComfyUI runs one prompt at a time.
_stock_only = False


@dataclass(frozen=True)
class Comparison:
    stock: Tensor
    ours: Tensor
    difference: Tensor
    report: str


def stands_aside() -> bool:
    """Whether all Slipstream nodes upstream are to leave the current run to stock."""
    return _stock_only


def compare(model: Any, sped_up: Any, vae: Any, node_id: str | None, **sampling: Any) -> Comparison:
    # One step first, so that neither time holds loading or compiling.
    _sample(sped_up, {**sampling, "steps": 1})
    with _as_stock():
        stock_seconds, stock_latent = _sample(model, sampling)
    our_seconds, our_latent = _sample(sped_up, sampling)
    with _as_stock():
        stock, ours = (nodes.VAEDecode().decode(vae, latent)[0] for latent in (stock_latent, our_latent))
    error = (ours - stock).double()
    lines = [
        f"Stock {stock_seconds:.2f} s, Slipstream {our_seconds:.2f} s: {stock_seconds / our_seconds:.2f}x as fast.",
        f"PSNR {-10 * error.square().mean().log10():.1f} dB, SSIM {_ssim(ours, stock):.4f},"
        f" error {error.norm() / stock.double().norm().clamp(min=1e-12):.1e}.",
    ]
    activity.show(node_id, "comparison", activity.Notice(lines))
    return Comparison(stock, ours, ((ours - stock).abs() * _DIFFERENCE_GAIN).clamp(max=1), "\n".join(lines))


@contextmanager
def _as_stock() -> Iterator[None]:
    global _stock_only
    _stock_only = True
    try:
        yield
    finally:
        _stock_only = False


def _sample(model: Any, sampling: dict[str, Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    (latent,) = nodes.KSampler().sample(model, **sampling)
    return time.perf_counter() - start, latent


def _ssim(first: Tensor, second: Tensor) -> float:
    import kornia.metrics  # One of ComfyUI's own requirements, and slow to import.

    window = min(_SSIM_WINDOW, (min(first.shape[1:3]) - 1) | 1)
    frames = zip(first.float().movedim(3, 1).split(1), second.float().movedim(3, 1).split(1), strict=True)
    return float(torch.stack([kornia.metrics.ssim(a, b, window).mean() for a, b in frames]).mean())
