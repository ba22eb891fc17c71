"""Steady speed. A step's time is the median gap between the sampler's progress events."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from .. import models
from ..prompts import Link, node, with_freeu
from ..scenes import Speed, controlled, load, sample, texts
from ..server import Result, relative_error
from .contenders import (
    OURS,
    STOCK,
    STOCK_FUSED,
    TORCH_COMPILE,
    Contender,
    engine,
    header,
    memory_samples,
    precision,
    row,
    run,
)

_SIZE = (512, 512)


def sd15() -> None:
    """Full-size SD1.5 at 512x512 with cfg 7, four steps, from empty caches."""
    _compare([STOCK, STOCK_FUSED, TORCH_COMPILE, OURS], lambda speed: _sd15(speed, steps=4))


def precisions() -> None:
    """The same at each precision."""
    _compare([STOCK, precision("fast"), precision("8bit")], lambda speed: _sd15(speed, steps=4))


def engines() -> None:
    """The same with three steps, on each engine, waiting for its compiles."""
    _compare([STOCK, *map(engine, ("aten", "inductor", "oneflow"))], lambda speed: _sd15(speed, steps=3))


def families() -> None:
    """SDXL whole, and three full-width blocks each of Flux and Wan 1.3B."""
    cases: dict[str, dict[str, Any]] = {
        "sdxl": {"size": (384, 384)},
        "flux-blocks": {"size": _SIZE, "cfg": 1.0, "conditions": texts("flux", 256)},
        "wan-blocks": {"size": (416, 240), "frames": 4, "conditions": texts("wan", 512)},
    }
    for network, settings in cases.items():
        print(f"\n{network}, {settings['size'][0]}x{settings['size'][1]}\n")
        family = network.partition("-")[0]

        def workflow(speed: Speed, network: str = network, family: str = family, settings: Any = settings) -> Link:
            return sample(speed(load(network)), family=family, steps=3, **settings)

        _compare([STOCK_FUSED, TORCH_COMPILE, OURS], workflow)


def patches() -> None:
    """SD1.5 at 384x384 with cfg 7, under patches."""
    control_net = node(
        "ControlNetLoader", control_net_name=models.control_net(models.checkpoint("sd15", variant="whole"))
    )
    step = functools.partial(sample, size=(384, 384), steps=3)
    _against_stock({
        "plain": lambda speed: step(speed(_model())),
        "ControlNet": lambda speed: step(speed(_model()), controlled(speed.control(control_net))),
        "FreeU": lambda speed: step(with_freeu(speed(_model()))),
        "PAG": lambda speed: step(node("PerturbedAttentionGuidance", model=speed(_model()), scale=3.0)),
        "IP-Adapter-style": lambda speed: step(node("ImagePromptPatch", model=speed(_model()), weight=1.0)),
    })  # fmt: skip


def sizes() -> None:
    """SD1.5 at other sizes. The largest runs with cfg 1, to save time."""

    def at(width: int, height: int, **settings: Any) -> Callable[[Speed], Link]:
        return lambda speed: sample(speed(_model()), size=(width, height), **settings)

    _against_stock({
        "128x128": at(128, 128, steps=5),
        "200x328": at(200, 328, steps=3),
        "256x256, batch 3": at(256, 256, batch=3, steps=2),
        "1024x1024": at(1024, 1024, steps=2, cfg=1.0),
    })  # fmt: skip


def vae() -> None:
    """SD's VAE decoding 512x512. The time is that of the second image."""
    header("", "decode, s", "vs stock", "error")
    results: list[Result] = []
    for contender in (STOCK, OURS, engine("aten")):
        with contender.server() as server:
            loaded = contender.speed.vae(node("VAELoader", vae_name=models.vae()))
            for seed in (0, 1):
                image = node("VAEDecode", samples=node("SeededLatent", seed=seed, shape="1 4 64 64"), vae=loaded)
                result = run(server, node("ImageAsLatent", image=image))
            results.append(result)
            seconds = result.node_seconds["VAEDecode"]
            row(contender.name, seconds, results[0].node_seconds["VAEDecode"] / seconds, _error(result, results[0]))


def _model() -> Link:
    return load("sd15", variant="whole")


def _sd15(speed: Speed, steps: int) -> Link:
    checkpoint = _model()
    positive, negative = (
        node("CLIPTextEncode", clip=checkpoint[1], text=text) for text in ("a boat on a lake", "blur")
    )
    return sample(speed(checkpoint), (positive, negative), size=_SIZE, steps=steps)


def _compare(contenders: Sequence[Contender], workflow: Callable[[Speed], Link]) -> None:
    header("", "step, s", "speed-up", "until the first step ends, s", "peak memory, GB", "error", "fallbacks")
    first = None
    for contender in contenders:
        latent = workflow(contender.speed)
        with contender.server() as server:
            name = contender.speed.toggles.get("engine")
            if name and not server.status()["engines"][name]["available"]:
                row(contender.name, "not installed")
                continue
            time.sleep(1)  # Lets the server finish starting.
            with memory_samples(server) as memory:
                result = run(server, latent)
            first = first or result
            speed_up, fallbacks = first.step_seconds / result.step_seconds, len(server.gained().fallbacks)
            row(
                contender.name,
                result.step_seconds,
                speed_up,
                result.step_times[0],
                max(memory),
                _error(result, first),
                fallbacks,
            )


def _against_stock(workflows: dict[str, Callable[[Speed], Link]]) -> None:
    header("", "stock's step, s", "ours, s", "speed-up", "error")
    with STOCK.server() as server:
        stock = {title: run(server, workflow(STOCK.speed)) for title, workflow in workflows.items()}
    with OURS.server() as server:
        for title, workflow in workflows.items():
            ours, theirs = run(server, workflow(OURS.speed)), stock[title]
            row(
                title,
                theirs.step_seconds,
                ours.step_seconds,
                theirs.step_seconds / ours.step_seconds,
                _error(ours, theirs),
            )


def _error(ours: Result, stock: Result) -> str:
    return f"{relative_error(ours.tensors(), stock.tensors()):.0e}"
