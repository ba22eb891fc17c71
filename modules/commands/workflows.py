"""Reads API workflows, and varies them for a warm-up."""

from __future__ import annotations

import argparse
import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .common import CommandError

Prompt = dict[str, dict[str, Any]]
MAX_FILE_BYTES = 64 << 20
MAX_SIDE = 16384


@dataclass(frozen=True)
class Size:
    width: int
    height: int
    batch: int | None

    def __str__(self) -> str:
        return "x".join(str(number) for number in (self.width, self.height, self.batch) if number)


def parse_size(text: str) -> Size:
    found = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)(?:x([1-9]\d*))?", text.lower())
    if found is None or max(int(found[1]), int(found[2])) > MAX_SIDE:
        raise argparse.ArgumentTypeError(f"{text!r} is not WIDTHxHEIGHT or WIDTHxHEIGHTxBATCH, up to {MAX_SIDE} a side")
    return Size(int(found[1]), int(found[2]), int(found[3]) if found[3] else None)


def read_prompt(path: Path) -> Prompt:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise CommandError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MB, so it is no workflow.")
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path} is not JSON in UTF-8: {error}") from None
    if isinstance(data, dict) and isinstance(data.get("nodes"), list):
        raise CommandError(f"{path} is in the editor's format. Open it in ComfyUI and save it with Export (API).")
    if isinstance(data, dict) and isinstance(data.get("prompt"), dict) and "class_type" not in data["prompt"]:
        data = data["prompt"]  # The body of a request to /prompt.
    if not (isinstance(data, dict) and data):
        raise CommandError(f"{path} is no API workflow: it must be an object that maps ids to nodes.")
    for node_id, entry in data.items():
        if not (
            isinstance(entry, dict) and isinstance(entry.get("class_type"), str) and type(entry.get("inputs")) is dict
        ):
            raise CommandError(f"{path} is no API workflow: its entry {node_id!r} lacks class_type or inputs.")
    return data


def varied(prompt: Prompt, name: str, size: Size | None, steps: int | None) -> Prompt:
    """Slipstream's nodes wait for the compiler. The size goes to each node that has a width and a height."""
    prompt = copy.deepcopy(prompt)
    inputs = [entry["inputs"] for entry in prompt.values()]
    for entry in prompt.values():
        if entry["class_type"].startswith("Slipstream"):
            entry["inputs"]["first_run"] = "wait"
        if steps is not None and "steps" in entry["inputs"]:
            entry["inputs"]["steps"] = steps
    if size is not None:
        sized = [given for given in inputs if {"width", "height"} <= given.keys()]
        batched = [given for given in inputs if "batch_size" in given]
        if not sized or (size.batch and not batched):
            missing = "a batch_size" if sized else "a width and a height"
            raise CommandError(f"{name} has no node with {missing}, so the size {size} cannot be set.")
        for given in sized:
            given.update(width=size.width, height=size.height)
        for given in batched if size.batch else ():
            given["batch_size"] = size.batch
    return prompt
