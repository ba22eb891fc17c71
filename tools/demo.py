"""`run.py demo`: the turbo toggles beside stock, then each engine, with LoRA and ControlNet swaps."""

from __future__ import annotations

import argparse
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch

from . import models, paths
from .prompts import Prompt, node, prompt_for
from .scenes import draw, trained
from .server import PromptError, Result, Server, device_flags, relative_error
from .small import api_twin

_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Edit:
    title: str
    lora: str | None = None
    control_net: str | None = None


def main() -> int:
    parser = argparse.ArgumentParser(prog="run.py demo", description=__doc__)
    parser.add_argument("--checkpoint", type=Path, help="a .safetensors checkpoint; by default a small random model")
    parser.add_argument("--size", type=int, help="pixels a side: 128 for the small model, 512 for a real one")
    parser.add_argument("--steps", type=int, help="10 for the small model, 20 for a real one")
    parser.add_argument("--output", type=Path, default=paths.PACK / "demo-output", help="where the images go")
    parser.add_argument("--precision", default="fast", choices=["exact", "fast", "8bit"], help="for the comparison")
    parser.add_argument("--step-cache", default="medium", choices=["off", "light", "medium", "strong"], help="likewise")
    options = parser.parse_args()
    options.size = options.size or (512 if options.checkpoint else 128)
    options.steps = options.steps or (20 if options.checkpoint else 10)
    print("Making the models for the swaps. Their weights are random, so every mistake would show.", flush=True)
    checkpoint = options.checkpoint or models.FOLDER / "checkpoints" / models.checkpoint("sd15-small", variant="whole")
    try:
        edits = _edits(checkpoint.absolute())
    except (OSError, safetensors.SafetensorError) as error:
        parser.error(f"{checkpoint} is not a readable .safetensors checkpoint: {error}")
    options.output.mkdir(parents=True, exist_ok=True)

    print("Starting ComfyUI with an empty Slipstream cache.", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        server = Server(
            [models.FOLDER], device_flags(), {"SLIPSTREAM_CACHE_DIR": cache}, checkpoints=checkpoint.absolute().parent
        )
        with server:
            try:
                _show_turbo_toggles(server, options)
                errors = _Demo(server, checkpoint.name, options).compare(edits)
            except PromptError as error:
                raise SystemExit(f"\nComfyUI could not run the workflow: {error}") from None
            status = server.status()
    for fallback in status["fallbacks"]:
        print(f"Fell back in {fallback['region']}: {fallback['reason']}")
    print(f"The images are in {options.output}. The largest error against stock is {max(errors):.1e}.")
    # In half precision, as on a GPU, stock itself is further than that from the true result.
    return int(bool(status["fallbacks"]) or (max(errors) > _TOLERANCE and not torch.cuda.is_available()))


def _show_turbo_toggles(server: Server, options: argparse.Namespace) -> None:
    """Through the Compare node, on the user's checkpoint or else on the two small trained models."""
    toggles = {"engine": "aten", "precision": options.precision, "step_cache": options.step_cache}
    if options.checkpoint:
        prompt = api_twin("compare")
        inputs = {entry["class_type"]: entry["inputs"] for entry in prompt.values()}
        inputs["CheckpointLoaderSimple"]["ckpt_name"] = options.checkpoint.name
        inputs["EmptyLatentImage"].update(width=options.size, height=options.size)
        inputs["SlipstreamCompare"].update(toggles, steps=options.steps)
        prompts = {options.checkpoint.stem: prompt}
    else:
        pixels = node("VAELoader", vae_name="pixel_space")
        prompts = {
            kind: prompt_for(node("SlipstreamCompare", **draw(trained(kind), batch=4).inputs, vae=pixels, **toggles))
            for kind in ("unet", "transformer")
        }
    for name, prompt in prompts.items():
        print(f"\n{name}, with precision={options.precision} and step_cache={options.step_cache}", flush=True)
        result = server.run(prompt)
        print(result.node_texts[-1])
        for index, path in enumerate(result.files):
            shutil.copy(path, options.output / f"{name}-{index}-stock-ours-difference.png")
    server.gained()


def _edits(checkpoint: Path) -> list[Edit]:
    edits = [
        Edit("plain"),
        *(Edit(f"LoRA {name}", lora=models.lora(checkpoint, seed=seed)) for seed, name in enumerate("AB")),
    ]
    try:
        return edits + [
            Edit(f"ControlNet {name}", control_net=models.control_net(checkpoint, seed))
            for seed, name in enumerate("AB")
        ]
    except ValueError as reason:
        print(reason)
        return edits


class _Demo:
    def __init__(self, server: Server, checkpoint: str, options: argparse.Namespace) -> None:
        self._server = server
        self._checkpoint = checkpoint
        self._options = options

    def compare(self, edits: list[Edit]) -> list[float]:
        print("\nengine    workflow        total s   step s  vs stock    error  compiles  plans")
        stock = [self._run("stock", edit, None)[0] for edit in edits]
        errors = []
        states = self._server.status()["engines"]
        for engine in ("aten", "inductor", "oneflow"):
            if (state := states[engine])["available"]:
                errors += [self._run(engine, edit, expected)[1] for edit, expected in zip(edits, stock, strict=True)]
            else:
                print(f"{engine:<10}left out: {state['reason']}")
        return errors

    def _run(self, engine: str, edit: Edit, stock: Result | None) -> tuple[Result, float]:
        label = f"{engine:<10}{edit.title:<14}"

        def show_progress(kind: str, data: Any) -> None:
            if kind == "progress":
                print(f"{label}working, {data['value']} of {data['max']}".ljust(60), end="\r", flush=True)

        result = self._server.run(self._prompt(engine, edit), show_progress)
        gain = self._server.gained()
        image = next(path for path in result.files if path.suffix == ".png")
        shutil.copy(image, self._options.output / f"{edit.title}-{engine}.png".replace(" ", "-"))
        error = relative_error(result.tensors(), (stock or result).tensors())
        ratio = (stock or result).step_seconds / result.step_seconds
        figures = f"{result.seconds:>9.1f}{result.step_seconds:>9.2f}{ratio:>9.2f}x{error:>9.0e}"
        print(f"{label}{figures}{gain.compiles:>10}{gain.plans:>7}", flush=True)
        return result, error

    def _prompt(self, engine: str, edit: Edit) -> Prompt:
        prompt: Prompt = api_twin("sd15")
        inputs = {entry["class_type"]: entry["inputs"] for entry in prompt.values()}
        sampler = inputs["KSampler"]

        def add(class_type: str, **given: Any) -> list[Any]:
            prompt[class_type] = {"class_type": class_type, "inputs": given}
            return [class_type, 0]

        toggles = {"enabled": False} if engine == "stock" else {"engine": engine, "first_run": "wait"}
        inputs["CheckpointLoaderSimple"]["ckpt_name"] = self._checkpoint
        inputs["EmptyLatentImage"].update(width=self._options.size, height=self._options.size)
        inputs["SlipstreamModel"].update(toggles)
        sampler["steps"] = self._options.steps
        add("SaveLatent", samples=inputs["VAEDecode"]["samples"], filename_prefix="latent")
        if edit.lora:
            sampler["model"] = add(
                "LoraLoaderModelOnly", model=sampler["model"], lora_name=edit.lora, strength_model=0.2
            )
        if edit.control_net:
            loaded = add("ControlNetLoader", control_net_name=edit.control_net)
            control = {
                "control_net": add("SlipstreamControlNet", control_net=loaded, **toggles),
                "image": add("SeededImage", seed=0),
            }
            conditions = {name: sampler[name] for name in ("positive", "negative")}
            applied, _ = add(
                "ControlNetApplyAdvanced", **conditions, **control, strength=0.2, start_percent=0, end_percent=1
            )
            sampler.update(positive=[applied, 0], negative=[applied, 1])
        return prompt
