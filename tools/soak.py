"""`run.py soak`: random edits against stock, and kills in the middle of compiling. CI runs a few of each."""

from __future__ import annotations

import argparse
import contextlib
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from . import models
from .prompts import Link, fresh_prompt, node, with_freeu, with_lora
from .scenes import Speed, controlled, load, sample, texts
from .server import Server, relative_error

TOLERANCE = 1e-4
_EDITS: dict[str, list[Any]] = {
    "lora": [None, ("lora", 1.0), ("lora", 0.4), ("loha", 1.0)],
    "checkpoint": [0, 1],
    "control": [None, (0, 1.0), (0, 0.5), (1, 1.0)],
    "patch": [None, "freeu", "pag", "image prompt"],
    "size": [(32, 32, 1, 77), (64, 48, 1, 77), (48, 64, 2, 77), (72, 40, 1, 154)],
    "toggles": [{"enabled": True}, {"engine": "aten"}, {"enabled": False}, {"step_cache": "strong"}],
}
_FIRST_STATE = {name: choices[0] for name, choices in _EDITS.items()}
_ACTIONS = ("cancel", "free")


def main() -> int:
    parser = argparse.ArgumentParser(prog="run.py soak", description=__doc__)
    parser.add_argument("--edits", type=int, default=500)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    growth = 0.0
    with tempfile.TemporaryDirectory() as cache:
        environment = {"SLIPSTREAM_CACHE_DIR": cache, "SLIPSTREAM_STRICT": "1"}
        with Server([models.FOLDER], environment=environment) as server:
            memory = []
            for count, error in enumerate(edit(server, options.edits, options.seed), 1):
                if count % 100 == 0:
                    # The same prompt before each reading, so that they can be compared.
                    server.run(fresh_prompt(_workflow(Speed(engine="aten"), _FIRST_STATE)))
                    memory.append(resting_memory(server))
                    growth = memory[-1] / memory[0] - 1
                    figures = f"worst error {error:.0e}, {memory[-1] / 1e6:.0f} MB, {growth:+.1%}"
                    print(f"{count} edits, {server.status()['replays']} replays: {figures}", flush=True)
            for count, moment in enumerate(kill(server, Path(cache), options.kills, options.seed), 1):
                print(f"kill {count}, {moment}: the next start matches stock", flush=True)
    return growth >= 0.05


def edit(server: Server, count: int, seed: int) -> Iterator[float]:
    """Yields the largest error so far after each edit. Raises on a mismatch."""
    chance, state = random.Random(seed), dict(_FIRST_STATE)
    stock: dict[str, torch.Tensor] = {}
    worst = 0.0
    for _ in range(count):
        change = chance.choice([*_EDITS, *_ACTIONS])
        if change == "free":
            server.free()
        elif change == "cancel":
            prompt = fresh_prompt(_workflow(Speed(**state["toggles"]), state, steps=50))
            if not server.run(
                prompt, lambda kind, data: kind == "progress" and server.request("/interrupt", {})
            ).was_interrupted:
                raise AssertionError(f"Cancel was ignored with {state}")
        else:
            state[change] = chance.choice([choice for choice in _EDITS[change] if choice != state[change]])
        plain = _workflow(Speed(), state)
        if repr(plain) not in stock:
            stock[repr(plain)] = server.run(fresh_prompt(plain)).tensors()
        server.gained()
        ours = server.run(fresh_prompt(_workflow(Speed(**state["toggles"]), state))).tensors()
        gain, error = server.gained(), relative_error(ours, stock[repr(plain)])
        if (
            not error <= TOLERANCE
            or gain.fallbacks
            or bool(gain.compiled_calls) != state["toggles"].get("enabled", True)
        ):
            raise AssertionError(f"After the edit {change}, {state} is off by {error:.1e}, with {gain}")
        worst = max(worst, error)
        yield worst


def resting_memory(server: Server) -> int:
    server.free()
    time.sleep(3)  # Slipstream gives memory back a moment later.
    return server.process.memory_info().rss


def kill(server: Server, cache: Path, count: int, seed: int, engine: str = "inductor") -> Iterator[str]:
    """Two models take turns: one shows that the last kill did no harm, and the other is being compiled."""
    chance = random.Random(seed)

    def prompt(index: int, speed: Speed) -> Any:
        family = ("flux", "wan")[index % 2]
        return fresh_prompt(sample(speed(load(f"{family}-small")), family=family, size=(32, 32)))

    def run_until_killed(index: int) -> None:
        with contextlib.suppress(Exception):
            server.run(prompt(index, Speed(engine=engine)))

    stock = [server.run(prompt(index, Speed())).tensors() for index in range(2 * bool(count))]
    for index in range(count):
        server.request("/slipstream/cache", method="DELETE")
        runner = threading.Thread(target=run_until_killed, args=[index])
        runner.start()
        delay, at_a_write = chance.uniform(0, 8), chance.random() < 0.5
        time.sleep(delay / 4 if at_a_write else delay)
        deadline = time.monotonic() + 20
        while at_a_write and not any(cache.glob("*.slip-part")) and time.monotonic() < deadline:
            pass
        server.stop()
        runner.join()
        was_writing = any(cache.glob("*.slip-part"))
        server.start()
        error = relative_error(server.run(prompt(index, Speed(engine=engine))).tensors(), stock[index % 2])
        gain = server.gained()
        if not error <= TOLERANCE or gain.fallbacks or not gain.compiled_calls:
            raise AssertionError(f"After kill {index + 1} the picture is off by {error:.1e}, with {gain}")
        for leftover in cache.glob("*.slip-part"):
            leftover.unlink(missing_ok=True)
        yield "during a write" if was_writing else "during a compile"


def _workflow(speed: Speed, state: dict[str, Any], steps: int = 2) -> Link:
    name = models.checkpoint("sd15-wide")
    model = speed(load("sd15-wide", state["checkpoint"]))
    width, height, batch, length = state["size"]
    conditions = texts(length=length)
    if state["lora"]:
        model = with_lora(model, models.lora(name, state["lora"][0]), state["lora"][1])
    if state["control"]:
        loaded = node("ControlNetLoader", control_net_name=models.control_net(name, state["control"][0]))
        shared = Speed(**{key: value for key, value in speed.toggles.items() if key != "step_cache"})
        conditions = controlled(shared.control(loaded), conditions, strength=state["control"][1])
    patched = {
        None: model,
        "freeu": with_freeu(model),
        "pag": node("PerturbedAttentionGuidance", model=model, scale=3.0),
        "image prompt": node("ImagePromptPatch", model=model, weight=1.0),
    }
    return sample(patched[state["patch"]], conditions, size=(width, height), batch=batch, steps=steps)
