"""`run.py bench`: Slipstream beside stock ComfyUI and its TorchCompileModel, through the HTTP API."""

from __future__ import annotations

import argparse
import platform

import torch

from . import editing, gpu, quality, scale, speed

PARTS = {
    "sd15": speed.sd15,
    "precisions": speed.precisions,
    "quality": quality.quality,
    "engines": speed.engines,
    "patches": speed.patches,
    "sizes": speed.sizes,
    "vae": speed.vae,
    "families": speed.families,
    "starts": editing.starts,
    "swaps": editing.swaps,
    "editing": editing.editing,
    "scale": scale.scale,
    "dispatch": scale.dispatch,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="run.py bench", description=__doc__)
    known = [*PARTS, *gpu.WORKS]
    known_text = ", ".join(known)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {known_text}; by default sd15 or gpu-sd15")
    gpu.add_options(parser)
    options = parser.parse_args()
    names = options.parts or ["gpu-sd15" if torch.cuda.is_available() else "sd15"]
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown part {unknown[0]}. Choose from: {known_text}.")
    if gpu.WORKS.keys() & set(names) and not (torch.cuda.is_available() or options.small):
        parser.error("the gpu parts need an NVIDIA card. --small rehearses them on the CPU.")
    device = (
        torch.cuda.get_device_name()
        if torch.cuda.is_available()
        else f"{torch.get_num_threads()} {platform.machine()} cores"
    )
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {device}", flush=True)
    for name in names:
        print(f"\n## {name}\n", flush=True)
        if name in gpu.WORKS:
            gpu.compare(gpu.WORKS[name], options)
        else:
            print(f"{PARTS[name].__doc__}\n", flush=True)
            PARTS[name]()
