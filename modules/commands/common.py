"""What all commands share: finding ComfyUI and the cache."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..runtime.settings import cache_folder, max_cache_bytes
from ..store import Store


class CommandError(Exception):
    pass


def add_command(commands: Any, name: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.add_argument("--cache", type=Path, help="the cache folder; by default SLIPSTREAM_CACHE_DIR, or ComfyUI's")
    parser.add_argument("--comfyui", type=Path, help="ComfyUI's folder; by default the one around this pack")
    parser.set_defaults(run=run)
    return parser


def comfyui(options: argparse.Namespace) -> Path | None:
    folder = (options.comfyui or Path(__file__).parents[2].parent.parent).absolute()
    if (folder / "main.py").is_file() and (folder / "comfy").is_dir():
        return folder
    if options.comfyui:
        raise CommandError(f"{folder} holds no ComfyUI: main.py or comfy/ is missing.")
    return None


def store(options: argparse.Namespace) -> Store:
    host = comfyui(options)
    folder = options.cache or cache_folder(host and host / "user/__slipstream")
    return Store(folder.absolute(), max_cache_bytes())
