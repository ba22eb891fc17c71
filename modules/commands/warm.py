"""The command that fills the cache ahead of serving."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from . import comfyui, common, workflows
from .common import CommandError


def add_command(commands: Any) -> None:
    parser = common.add_command(commands, "warm", _warm)
    parser.add_argument("workflows", nargs="+", type=Path, metavar="workflow", help="a file saved with Export (API)")
    parser.add_argument("--sizes", nargs="+", type=workflows.parse_size, metavar="WxH[xBATCH]", default=[None])
    parser.add_argument("--steps", type=int, help="sample with this many steps, to save time")


def _warm(options: argparse.Namespace) -> None:
    """Run API workflows at each size, and compile all that they need. Flags after -- go to ComfyUI."""
    prompts = {path: workflows.read_prompt(path) for path in options.workflows}
    runs = {
        f"{path} at {size}" if size else str(path): workflows.varied(prompt, str(path), size, options.steps)
        for path, prompt in prompts.items()
        for size in options.sizes
    }
    folder, store = common.comfyui(options), common.store(options)
    if folder is None:
        raise CommandError("No ComfyUI was found around this pack. Name its folder with --comfyui.")
    store.folder.mkdir(parents=True, exist_ok=True)
    if not os.access(store.folder, os.W_OK):
        raise CommandError(f"{store.folder} is not writable.")
    with comfyui.started(folder, options.comfyui_flags, store.folder) as server:
        for title, prompt in runs.items():
            before = server.request("/slipstream/status")
            try:
                server.run(prompt)
            except CommandError as error:
                raise CommandError(f"{title}: {error}") from None
            server.wait_for(lambda: not server.request("/slipstream/status")["pending"])
            after = server.request("/slipstream/status")
            # ComfyUI does not repeat work, so a workflow with our nodes may add no calls.
            has_ours = any(entry["class_type"].startswith("Slipstream") for entry in prompt.values())
            if not any(after["calls"].values()) or (after["calls"] == before["calls"] and not has_ours):
                raise CommandError(f"{title} ran nothing through a Slipstream node. Add Slipstream Model to it.")
            print(f"{title}: {after['compiles'] - before['compiles']} compiles", flush=True)
    for fallback in after["fallbacks"]:
        print(f"Fell back in {fallback['region']}: {fallback['reason']}")
    print(f"{len(store.entries())} entries are in {store.folder}")
