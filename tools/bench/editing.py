"""What a user waits for besides the steps: starts, swaps, Cancel and a day's edits."""

from __future__ import annotations

import time
from typing import Any

from .. import models
from ..prompts import Link, node, prompt_for, save_latent, with_freeu, with_lora
from ..scenes import Speed, controlled, load, sample, texts
from ..server import relative_error
from .contenders import OURS, STOCK, TORCH_COMPILE, engine, header, row, run


def starts() -> None:
    """A 20-step SD1.5 image at 256x256, loading included, and Cancel while waiting for the compiler."""
    header("", "image, s", "share of stock's time", "until the first step ends, s", "compiles", "error")
    with STOCK.server() as server:
        stock = run(server, _edit(STOCK.speed, steps=20))
    row("stock", stock.seconds, 1.0, stock.step_times[0], 0, "")
    with OURS.server() as server:
        for title in ("Slipstream, empty cache", "Slipstream, after a restart"):
            ours = run(server, _edit(OURS.speed, steps=20))
            error = f"{relative_error(ours.tensors(), stock.tensors()):.0e}"
            row(title, ours.seconds, ours.seconds / stock.seconds, ours.step_times[0], server.gained().compiles, error)
            server.wait_until_compiled()
            server.restart()
        run(server, _edit(STOCK.speed, steps=1))
        ours = run(server, _edit(OURS.speed))
        extra = ours.step_times[0] - ours.step_seconds
        print(f"\nAfter a restart, loading from the cache, the first-use checks and derived weights add {extra:.2f} s.")
    _cancel()


def _cancel() -> None:
    waiting = engine("inductor")
    cancelled: list[float] = []
    with waiting.server() as server:

        def cancel(kind: str, data: Any) -> None:
            if kind == "text" and data.startswith("Compiling") and not cancelled:
                time.sleep(5)
                cancelled.append(time.perf_counter())
                server.request("/interrupt", {})

        server.run(prompt_for(save_latent(sample(waiting.speed(load())))), cancel)
        print(f"\nCancel during a compile answers in {time.perf_counter() - cancelled[0]:.2f} s.")


def swaps() -> None:
    """SD1.5 at 256x256: what a swap adds to the time until the first step ends."""
    edits: dict[str, dict[str, Any]] = {
        "a LoRA on every layer": {"lora": 0},
        "another LoRA": {"lora": 1},
        "another checkpoint": {"checkpoint": 1},
    }
    header("", "step, s", *(f"{title}, s" for title in edits))
    for contender in (STOCK, OURS):
        prompts = [_edit(contender.speed, steps=2, **edit) for edit in ({"seed": 0}, {}, *edits.values())]
        with contender.server() as server:
            _, unchanged, *swapped = (run(server, prompt) for prompt in prompts)
        row(
            contender.name,
            unchanged.step_seconds,
            *(result.step_times[0] - unchanged.step_times[0] for result in swapped),
        )


def editing() -> None:
    """Twelve four-step SD1.5 prompts near 256x256, from empty caches, with a restart before the tenth."""
    changes: list[dict[str, Any]] = [
        *({}, {"seed": 2}, {"lora": 0}, {"strength": 0.5}, {"length": 154}, {"size": (320, 256)}),
        *({"batch": 2}, {"batch": 1, "control": True}, {"control": False, "freeu": True}),
        *({"seed": 3}, {"lora": 1}, {"checkpoint": 1}),
    ]
    header("", "total, s", "speed-up", "longest prompt, s", "largest error")
    stock: list[Any] = []
    for contender in (STOCK, TORCH_COMPILE, OURS):
        state: dict[str, Any] = {}
        prompts = [_edit(contender.speed, **(state := state | change)) for change in changes]
        results = []
        with contender.server() as server:
            for index, prompt in enumerate(prompts):
                if index == 9:
                    server.restart()
                results.append(run(server, prompt))
        stock = stock or results
        total, stock_total = (sum(result.seconds for result in some) for some in (results, stock))
        error = max(
            relative_error(ours.tensors(), theirs.tensors()) for ours, theirs in zip(results, stock, strict=True)
        )
        row(contender.name, total, stock_total / total, max(result.seconds for result in results), f"{error:.0e}")


def _edit(
    speed: Speed,
    checkpoint: int = 0,
    lora: int | None = None,
    strength: float = 1.0,
    length: int = 77,
    control: bool = False,
    freeu: bool = False,
    **settings: Any,
) -> Link:
    name = models.checkpoint("sd15", variant="whole")
    model = speed(load("sd15", checkpoint, "whole"))
    model = model if lora is None else with_lora(model, models.lora(name, seed=lora), strength)
    conditions = texts(length=length)
    if control:
        conditions = controlled(
            speed.control(node("ControlNetLoader", control_net_name=models.control_net(name))), conditions
        )
    settings = {"size": (256, 256), "steps": 4, **settings}
    return sample(with_freeu(model) if freeu else model, conditions, **settings)
