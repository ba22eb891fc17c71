"""What the lossy toggles cost in quality, on the two small trained models."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy
import torch

from .. import paths
from ..prompts import Link, fresh_prompt, node
from ..scenes import Speed, draw, trained
from ..server import Server, psnr
from .contenders import STOCK, header, row

# The error budgets were chosen on other seeds.
_SEEDS = range(3000, 3004)
_BATCH = 8
_LEVELS = ("light", "medium", "strong")
_EASY_THRESHOLDS = (0.03, 0.07, 0.15, 0.4, 1.0)
_FEWER_STEPS = (20, 16, 13, 10)


@dataclass(frozen=True)
class _Point:
    share: float  # Of the time with `exact` and no step cache.
    mean: float
    worst: float


def quality() -> None:
    """32 pictures in batches of 8, 30 Euler steps, cfg 3, on `aten`. PSNR is against stock."""
    curves = {}
    with STOCK.server() as server:
        for kind in ("unet", "transformer"):
            print(f"\n{kind}\n")
            curves[kind] = _measure(server, trained(kind))
    _plot(curves)


def _measure(server: Server, model: Link) -> dict[str, list[_Point]]:
    def run(latent: Callable[[int], Link]) -> tuple[float, torch.Tensor]:
        results = [server.run(fresh_prompt(latent(seed))) for seed in _SEEDS]
        return sum(r.node_seconds["KSampler"] for r in results), torch.cat([r.tensors() for r in results])

    def point(patched: Link, steps: int = 30) -> _Point:
        server.run(fresh_prompt(draw(patched, batch=_BATCH, steps=5)))
        seconds, pictures = run(lambda seed: draw(patched, seed, _BATCH, steps=steps))
        values = psnr(pictures, stock, len(_SEEDS) * _BATCH)
        return _Point(seconds / exact_seconds, float(values.mean()), float(values.min()))

    def ours(**toggles: str | int) -> Link:
        return Speed(engine="aten", **toggles)(model)

    def easy(threshold: float) -> Link:
        limits = {"start_percent": 0.15, "end_percent": 0.95}
        return node(
            "EasyCache", model=node("CopiedInput", model=ours()), reuse_threshold=threshold, **limits, verbose=False
        )

    stock, exact_seconds = run(lambda seed: draw(model, seed, _BATCH))[1], 1.0
    exact_seconds = point(ours()).share
    rivals = {
        "EasyCache": [point(easy(threshold)) for threshold in _EASY_THRESHOLDS],
        "fewer steps": [point(ours(), steps) for steps in _FEWER_STEPS],
    }
    header("", "share of the time", "mean PSNR, dB", "worst, dB", *(f"{name} at that time, dB" for name in rivals))
    for name in ("fast", "8bit"):
        found = point(ours(precision=name))
        row(f"`{name}`", "", f"{found.mean:.1f}", f"{found.worst:.1f}", "", "")
    levels = [point(ours(step_cache=level)) for level in _LEVELS]
    for level, found in zip(_LEVELS, levels, strict=True):
        others = [_at_time(points, found.share) for points in rivals.values()]
        row(f"`{level}`", found.share, f"{found.mean:.1f}", f"{found.worst:.1f}", *others)
    return {"step_cache": levels, **rivals}


def _at_time(points: list[_Point], share: float) -> str:
    """A rival gets the best of its settings that are no slower, or what lies between two of them."""
    points = sorted(points, key=lambda point: point.share)
    best = numpy.maximum.accumulate([point.mean for point in points])
    value = numpy.interp(share, [point.share for point in points], best)
    return f"{value:.1f}" + (f" (at {points[0].share:.2f})" if share < points[0].share else "")


def _plot(curves: dict[str, dict[str, list[_Point]]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (kind, lines) in zip(figure.subplots(1, len(curves), sharey=True), curves.items(), strict=True):
        for name, points in lines.items():
            shown = [point for point in points if point.mean < 80]  # A setting that skips nothing is off the scale.
            axes.plot([1 / point.share for point in shown], [point.mean for point in shown], "o-", label=name)
        for level, point in zip(_LEVELS, lines["step_cache"], strict=True):
            axes.annotate(level, (1 / point.share, point.mean), xytext=(4, 4), textcoords="offset points")
        axes.set(title=kind, xlabel="speed-up", ylabel="mean PSNR against stock, dB")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(paths.PACK / "docs/quality.png", dpi=100)
    print("\nThe plot is in docs/quality.png.")
