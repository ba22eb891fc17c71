"""Who is measured, each on a server of its own, and how a table is printed."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil

from .. import models
from ..prompts import Link, node, prompt_for, save_latent
from ..scenes import Speed
from ..server import Result, Server, device_flags

_FUSED_ATTENTION = ("--use-pytorch-cross-attention",)


class TorchCompile(Speed):
    def __call__(self, model: Link) -> Link:
        return node("TorchCompileModel", model=model, backend="inductor")

    def vae(self, vae: Link) -> Link:
        return node("CompileVAE", vae=vae, mode="default")


class HandTuned(Speed):
    def __call__(self, model: Link) -> Link:
        return node("CompileModel", model=model, mode="max-autotune")

    def control(self, control_net: Link) -> Link:
        # Its results are held across the model's call, which a CUDA graph would overwrite.
        return node("CompileControlNet", control_net=control_net, mode="max-autotune-no-cudagraphs")

    def vae(self, vae: Link) -> Link:
        return node("CompileVAE", vae=vae, mode="max-autotune")


@dataclass(frozen=True)
class Contender:
    name: str
    speed: Speed
    flags: tuple[str, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()

    @contextlib.contextmanager
    def server(self, cache: str | None = None) -> Iterator[Server]:
        """With empty caches, unless `cache` names a folder that another server has used."""
        with tempfile.TemporaryDirectory() as empty:
            folders = {
                "SLIPSTREAM_CACHE_DIR": f"{cache or empty}/ours",
                "TORCHINDUCTOR_CACHE_DIR": f"{cache or empty}/inductor",
                "TRITON_CACHE_DIR": f"{cache or empty}/triton",
                **dict(self.environment),
            }
            with Server([models.FOLDER], (*device_flags(), *self.flags), folders) as server:
                yield server


STOCK = Contender("stock", Speed())
STOCK_FUSED = Contender("stock, `--use-pytorch-cross-attention`", Speed(), _FUSED_ATTENTION)
TORCH_COMPILE = Contender("TorchCompileModel, same flag", TorchCompile(), _FUSED_ATTENTION)
FLOAT32 = Contender("float32", Speed(), ("--force-fp32", "--fp32-unet", "--fp32-vae"), (("NVIDIA_TF32_OVERRIDE", "0"),))
OURS = Contender("Slipstream, default toggles", Speed(enabled=True))


def precision(name: str) -> Contender:
    return Contender(f"Slipstream, `{name}`", Speed(precision=name))


def engine(name: str) -> Contender:
    return Contender(f"Slipstream, `{name}`", Speed(engine=name, first_run="wait"))


def run(server: Server, latent: Link) -> Result:
    return server.run(prompt_for(save_latent(latent)))


def memory_samples(server: Server) -> contextlib.AbstractContextManager[list[float]]:
    """Gigabytes resident in the server and its children."""
    family, turns = [server.process], itertools.count()

    def gigabytes() -> float:
        if next(turns) % 25 == 0:  # Listing processes is slow enough to disturb the timing.
            with contextlib.suppress(psutil.Error):
                family[1:] = server.process.children(recursive=True)
        return sum(map(_resident, family)) / 1e9

    return sampled(gigabytes)


@contextlib.contextmanager
def sampled(read: Callable[[], float]) -> Iterator[list[float]]:
    """Fifty times a second."""
    samples = [read()]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            samples.append(read())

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
