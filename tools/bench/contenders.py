"""Who is measured, each on a server of its own, and how a table is printed."""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from .. import models
from ..prompts import Link, node, prompt_for, save_latent
from ..scenes import Speed
from ..server import Result, Server, device_flags

_FUSED_ATTENTION = ("--use-pytorch-cross-attention",)


class _TorchCompile(Speed):
    def __call__(self, model: Link) -> Link:
        return node("TorchCompileModel", model=model, backend="inductor")


@dataclass(frozen=True)
class Contender:
    name: str
    speed: Speed
    flags: tuple[str, ...] = ()

    @contextlib.contextmanager
    def server(self, cache: str | None = None) -> Iterator[Server]:
        """With empty caches, unless `cache` names a folder that another server has used."""
        with tempfile.TemporaryDirectory() as empty:
            folders = {
                "SLIPSTREAM_CACHE_DIR": f"{cache or empty}/ours",
                "TORCHINDUCTOR_CACHE_DIR": f"{cache or empty}/inductor",
            }
            with Server([models.FOLDER], (*device_flags(), *self.flags), folders) as server:
                yield server


STOCK = Contender("stock", Speed())
STOCK_FUSED = Contender("stock, `--use-pytorch-cross-attention`", Speed(), _FUSED_ATTENTION)
TORCH_COMPILE = Contender("TorchCompileModel, same flag", _TorchCompile(), _FUSED_ATTENTION)
OURS = Contender("Slipstream, default toggles", Speed(enabled=True))


def precision(name: str) -> Contender:
    return Contender(f"Slipstream, `{name}`", Speed(precision=name))


def engine(name: str) -> Contender:
    return Contender(f"Slipstream, `{name}`", Speed(engine=name, first_run="wait"))


def run(server: Server, latent: Link) -> Result:
    return server.run(prompt_for(save_latent(latent)))


@contextlib.contextmanager
def memory_samples(server: Server) -> Iterator[list[float]]:
    """Gigabytes resident in the server and its children, fifty times a second."""
    samples: list[float] = []
    done = threading.Event()

    def watch() -> None:
        family = [server.process]
        while not done.wait(0.02):
            with contextlib.suppress(psutil.Error):
                if len(samples) % 25 == 0:  # Listing processes is slow enough to disturb the timing.
                    family = [server.process, *server.process.children(recursive=True)]
                samples.append(sum(_resident(process) for process in family) / 1e9)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0


def header(*titles: str) -> None:
    row(*titles)
    row("---", *["--:"] * (len(titles) - 1))


def row(*cells: str | float) -> None:
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )
