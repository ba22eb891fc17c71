"""Full-size models on a GPU, beside stock and both compile peers. It needs no network.

ComfyUI sends too few progress events to time a GPU's step. So a step is the difference between a long and a
short run of the sampler, over the difference in steps.
"""

from __future__ import annotations

import argparse
import dataclasses
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .. import models
from ..prompts import Link, fresh_prompt, node, with_lora
from ..scenes import Speed, controlled, load, sample, texts
from ..server import Server, relative_error
from .contenders import FLOAT32, OURS, STOCK, Contender, HandTuned, TorchCompile, header, row, sampled

_SHORT_STEPS = 4
_WARM_RUNS = 5  # A VAE is called once a run, and its first calls are not replayed.
_TIMED_RUNS = 3
_STATIC = "--disable-dynamic-vram"  # torch.compile cannot trace it.
CONTENDERS = {
    "stock": STOCK,
    "slipstream": dataclasses.replace(OURS, name="Slipstream, no C++ compiler", environment=(("CXX", "none"),)),
    "fast": Contender("stock, `--fast`", Speed(), ("--fast",)),
    "compile": Contender("TorchCompileModel", TorchCompile(), (_STATIC,)),
    "tuned": Contender("`torch.compile`, tuned", HandTuned(), (_STATIC, "--disable-cuda-malloc")),
    "inductor": dataclasses.replace(OURS, name="Slipstream, with Inductor"),
    "no-replay": dataclasses.replace(
        OURS, name="Slipstream, no replay", environment=(("CXX", "none"), ("SLIPSTREAM_REPLAY_SECONDS", "0"))
    ),
    "8bit": Contender("Slipstream, `8bit`", Speed(precision="8bit"), environment=(("CXX", "none"),)),
}
_USUAL = list(CONTENDERS)[:5]


@dataclass(frozen=True)
class Work:
    title: str
    teraflop: float  # For one step, counted with torch's FlopCounterMode.
    workflow: Callable[[Speed, int, bool], Link]  # Takes the steps, and whether the model is to be small.
    steps: int = 20
    timed_node: str = "KSampler"
    flags: tuple[str, ...] = ()


def _sampling(
    family: str, size: tuple[int, int], text: int = 77, cfg: float = 7.0, frames: int = 2
) -> Callable[..., Link]:
    def workflow(speed: Speed, steps: int, is_small: bool) -> Link:
        model, shape = (f"{family}-small", (64, 64)) if is_small else (family, size)
        return sample(speed(load(model)), texts(family, text), family, shape, frames=frames, steps=steps, cfg=cfg)

    return workflow


def _sdxl_with_control(speed: Speed, steps: int, is_small: bool) -> Link:
    network, side = ("sdxl-small", 64) if is_small else ("sdxl", 1024)
    name = models.checkpoint(network)
    control_net = speed.control(node("ControlNetLoader", control_net_name=models.control_net(name)))
    model = speed(with_lora(load(network), models.lora(name)))
    return sample(model, controlled(control_net, texts("sdxl")), "sdxl", (side, side), steps=steps)


def _decoding(speed: Speed, steps: int, is_small: bool) -> Link:
    latent = node("SeededLatent", seed=0, shape="1 4 8 8" if is_small else "1 4 128 128")
    vae = speed.vae(node("VAELoader", vae_name=models.vae()))
    return node("ImageAsLatent", image=node("VAEDecode", samples=latent, vae=vae))


WORKS = {
    "gpu-sd15": Work("SD1.5 at 512x512, with CFG", 1.61, _sampling("sd15", (512, 512)), steps=50),
    "gpu-sdxl": Work("SDXL at 1024x1024, with CFG", 13.5, _sampling("sdxl", (1024, 1024))),
    "gpu-sdxl-control": Work("SDXL at 1024x1024, with CFG, a LoRA and a ControlNet", 19.5, _sdxl_with_control),
    # Flux's published weights are bfloat16, and the generated ones float16.
    "gpu-flux": Work("Flux at 1024x1024", 74.4, _sampling("flux", (1024, 1024), 512, 1.0), 12, flags=("--bf16-unet",)),
    "gpu-wan": Work("Wan 1.3B, 81 frames of 832x480, with CFG", 566, _sampling("wan", (832, 480), 512, frames=21), 6),
    "gpu-vae": Work("SD's VAE decoding 1024x1024", 10.5, _decoding, steps=1, timed_node="VAEDecode"),
}


@dataclass(frozen=True)
class _Figures:
    step: float
    whole_run: float
    first_run: float
    until_compiled: float
    gigabytes: float
    result: torch.Tensor
    remark: str


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for the gpu parts")
    group.add_argument("--only", nargs="+", choices=CONTENDERS, default=_USUAL, help="whom to measure beside stock")
    group.add_argument(
        "--minutes", type=float, default=9, help="for each part; whoever is not done by then is left out"
    )
    group.add_argument("--cache", help="a folder for all compilers' caches, so that a second run can finish them")
    group.add_argument("--small", action="store_true", help="a rehearsal with small models, which also runs on a CPU")


def compare(work: Work, options: argparse.Namespace) -> None:
    deadline, peak = time.monotonic() + 60 * options.minutes, _matmul_teraflops()
    exact_prompt = fresh_prompt(work.workflow(Speed(), _SHORT_STEPS, options.small))  # It makes the model files.
    with FLOAT32.server() as server:
        exact = server.run(exact_prompt).tensors()
    title = f"A rehearsal, with a small model, of {work.title}" if options.small else work.title
    print(f"{title}. Steps in a run: {work.steps}. Matmul peak: {peak:.1f} TFLOP/s. Errors are against float32.\n")
    header(
        "", "step, ms", "speed-up", "of peak", "a whole run, s", "first run, s", "until compiled, s",
        "peak VRAM, GB", "of stock's", "error", "of stock's", "remark",
    )  # fmt: skip
    stock = None
    for name in dict.fromkeys(["stock", *options.only]):
        contender = CONTENDERS[name]
        try:
            ours = _measure(contender, work, options, deadline)
        except Exception as failure:  # One contender's must not cost the others their figures.
            row(contender.name, "out of time" if time.monotonic() > deadline else str(failure).splitlines()[0][:200])
            continue
        stock = stock or ours
        error, share = relative_error(ours.result, exact), work.teraflop / ours.step / peak
        row(
            contender.name, 1000 * ours.step, stock.step / ours.step, "" if options.small else f"{share:.0%}",
            ours.whole_run, ours.first_run, ours.until_compiled, ours.gigabytes, ours.gigabytes / stock.gigabytes,
            f"{error:.1e}", error / relative_error(stock.result, exact), ours.remark,
        )  # fmt: skip


def _measure(contender: Contender, work: Work, options: argparse.Namespace, deadline: float) -> _Figures:
    result, idle = torch.empty(0), _used_gigabytes()

    def seconds(server: Server, steps: int) -> float:
        nonlocal result
        answer = server.run(fresh_prompt(work.workflow(contender.speed, steps, options.small)))
        result = answer.tensors()
        return answer.node_seconds[work.timed_node]

    if time.monotonic() > deadline:
        raise TimeoutError
    flags = work.flags if torch.cuda.is_available() else ("--bf16-unet", "--bf16-vae")
    with dataclasses.replace(contender, flags=(*contender.flags, *flags)).server(options.cache) as server:
        watchdog = threading.Timer(deadline - time.monotonic(), server.stop)
        watchdog.daemon = True
        watchdog.start()
        start = time.perf_counter()
        first_run = seconds(server, _SHORT_STEPS)
        server.wait_until_compiled()
        until_compiled = time.perf_counter() - start
        while server.process.children() and contender.speed.toggles:  # Our worker has a CUDA context of its own.
            time.sleep(0.2)
        for _ in range(_WARM_RUNS if work.steps == 1 else 1):
            seconds(server, work.steps)
        server.gained()
        with sampled(_used_gigabytes) as used:
            whole_run = min(seconds(server, work.steps) for _ in range(_TIMED_RUNS))
        gain, step = server.gained(), whole_run
        if work.steps > 1:
            short_run = min(seconds(server, _SHORT_STEPS) for _ in range(_TIMED_RUNS))
            step = (whole_run - short_run) / (work.steps - _SHORT_STEPS)
        watchdog.cancel()
        counts = gain.calls | {"replays": gain.replays, "of CUDA graphs": gain.graph_replays}
        counts["fallbacks"] = len(server.status()["fallbacks"])
    remark = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    gigabytes = max(used) - idle if torch.cuda.is_available() else float("nan")
    return _Figures(step, whole_run, first_run, until_compiled, gigabytes, result, remark)


def _used_gigabytes() -> float:
    """By the driver's count, which includes what torch's own misses: dynamic VRAM, graphs and child processes."""
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return (total - free) / 1e9


def _matmul_teraflops() -> float:
    device, side = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 512)
    matrix, best = torch.randn(side, side, dtype=torch.bfloat16, device=device), 0.0
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(20):
            product = matrix @ matrix
        product[0, 0].item()
        best = max(best, 20 * 2 * side**3 / (time.perf_counter() - start) / 1e12)
    return best
