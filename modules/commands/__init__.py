"""The command line: `python PACK_FOLDER COMMAND`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from . import cache, warm
from .common import CommandError


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="slipstream", description="Fills and looks after Slipstream's cache.")
    commands = parser.add_subparsers(required=True, metavar="command")
    warm.add_command(commands)
    cache.add_commands(commands)
    ours, flags = list(arguments), []
    if "--" in ours:
        ours, flags = ours[: ours.index("--")], ours[ours.index("--") + 1 :]
    options = parser.parse_args(ours, argparse.Namespace(comfyui_flags=flags))
    try:
        options.run(options)
    except (CommandError, OSError, ValueError) as error:
        print(f"slipstream: {error}", file=sys.stderr)
        return 1
    return 0
