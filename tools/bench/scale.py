"""What dispatch costs, and whether a full cache and many sizes slow it or the start."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from ..imports import import_pack
from ..prompts import fresh_prompt
from ..scenes import Speed, load, sample, texts
from ..server import Result, Server
from .contenders import OURS, STOCK, STOCK_FUSED, Contender, header, row

_USUAL_ENTRIES, _USUAL_SIZES = 200, 10
_ROUNDS = 3
_ATEN = Speed(engine="aten")


def scale() -> None:
    """A Flux so small that its step is mostly Python. Two servers take turns; each time is the least of three."""
    with tempfile.TemporaryDirectory() as folder:
        caches = [_filled(Path(folder, str(factor)), factor * _USUAL_ENTRIES) for factor in (1, 10)]
        with STOCK.server(caches[0]) as usual, STOCK.server(caches[1]) as tenfold:
            servers = {1: usual, 10: tenfold}
            starts: dict[int, list[float]] = {factor: [] for factor in servers}
            for _ in range(_ROUNDS + 1):  # The first round captures.
                for factor, server in servers.items():
                    server.restart()
                    starts[factor].append(_run(server, steps=1).seconds)
            for factor, server in servers.items():
                for index in range(factor * _USUAL_SIZES):
                    _run(server, steps=1, size=(48 + 16 * (index % 10), 48 + 16 * (index // 10)))
            steps = [
                [_run(server, steps=200).node_seconds["KSampler"] / 200 for server in servers.values()]
                for _ in range(_ROUNDS)
            ]
    header("entries", "sizes seen", "first prompt after a start, s", "step, ms")
    for factor, times in zip(servers, zip(*steps, strict=True), strict=True):
        row(factor * _USUAL_ENTRIES, factor * _USUAL_SIZES, min(starts[factor][1:]), 1000 * min(times))


def dispatch() -> None:
    """The same small Flux in bfloat16, where all use stock's kernels and only Python differs. The least of three."""
    flags, unreplayed = (*STOCK_FUSED.flags, "--bf16-unet"), (("SLIPSTREAM_REPLAY_SECONDS", "0"),)
    no_compiler = (("CXX", "none"),)
    header("", "step, ms", "speed-up")
    stock = None
    for contender in (
        Contender("stock", STOCK.speed, flags),
        Contender("Slipstream, default toggles", OURS.speed, flags, no_compiler),
        Contender("without replay", OURS.speed, flags, unreplayed + no_compiler),
        Contender("without replay, on `aten`", _ATEN, flags, unreplayed),
    ):
        with contender.server() as server:
            _run(server, steps=20, speed=contender.speed)
            server.wait_until_compiled()
            runs = [_run(server, steps=200, speed=contender.speed) for _ in range(_ROUNDS)]
        step = min(run.node_seconds["KSampler"] for run in runs) / 200
        stock = stock or step
        row(contender.name, 1000 * step, stock / step)


def _filled(folder: Path, count: int) -> str:
    import_pack()
    from comfyui_slipstream.modules.store import Store

    store = Store(folder / "ours", max_bytes=1 << 40)
    for index in range(count):
        store.put(f"{index:032x}", os.urandom(20_000))
    return str(folder)


def _run(server: Server, steps: int, size: tuple[int, int] = (32, 32), speed: Speed = _ATEN) -> Result:
    return server.run(fresh_prompt(sample(speed(load("flux-small")), texts("flux", 2), "flux", size, steps=steps)))
