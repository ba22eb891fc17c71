"""Commands that list, verify, prune, export and import the cache."""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import Any

from ..store import bundle
from ..store.entries import Entry
from . import common
from .common import CommandError

_MB = 2**20


def add_commands(commands: Any) -> None:
    common.add_command(commands, "list", _list)
    verify = common.add_command(commands, "verify", _verify)
    verify.add_argument("--remove", action="store_true", help="remove the damaged entries")
    prune = common.add_command(commands, "prune", _prune)
    prune.add_argument("--max-mb", type=_amount, help="the size to get under; by default SLIPSTREAM_CACHE_MB")
    prune.add_argument("--days", type=_amount, help="also remove entries unused for this long")
    common.add_command(commands, "clear", _clear)
    common.add_command(commands, "export", _export).add_argument("bundle", type=Path)
    common.add_command(commands, "import", _import).add_argument("bundle", type=Path)


def _list(options: argparse.Namespace) -> None:
    """List the entries, least recently used first."""
    store = common.store(options)
    entries = store.entries()
    for entry in entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        print(f"{entry.key}  {used}  {entry.size / 1024:8.1f} kB  {store.kind(entry.key)}")
    print(f"{_total(entries)} in {store.folder}")


def _verify(options: argparse.Namespace) -> None:
    """Check each entry's checksum. Fails if any is damaged."""
    store = common.store(options)
    entries = store.entries()
    damaged = [entry for entry in entries if store.content(entry.key) is None]
    for entry in damaged:
        print(f"{entry.key} is damaged")
        if options.remove:
            store.remove(entry.key)
    if damaged and not options.remove:
        raise CommandError(f"{len(damaged)} of {len(entries)} entries are damaged. --remove removes them.")
    print(f"{len(entries) - len(damaged)} entries in {store.folder} are intact.")


def _prune(options: argparse.Namespace) -> None:
    """Remove the least recently used entries."""
    store = common.store(options)
    max_bytes = store.max_bytes if options.max_mb is None else int(options.max_mb * _MB)
    used_since = 0.0 if options.days is None else time.time() - options.days * 86400
    print(f"Removed {_total(store.prune(max_bytes, used_since))}.")


def _clear(options: argparse.Namespace) -> None:
    """Remove all entries. Other files in the folder stay."""
    print(f"Removed {_total(common.store(options).clear())}.")


def _export(options: argparse.Namespace) -> None:
    """Write the intact entries to a new file."""
    store = common.store(options)
    if not store.entries():
        raise CommandError(f"{store.folder} holds no entries.")
    print(f"Exported {bundle.export_bundle(store, options.bundle)} entries to {options.bundle}.")


def _import(options: argparse.Namespace) -> None:
    """Add a bundle's entries. They are executable code, so import only your own."""
    store = common.store(options)
    try:
        print(f"Imported {bundle.import_bundle(store, options.bundle)} entries into {store.folder}.")
    except bundle.BundleError as error:
        raise CommandError(f"{options.bundle} is refused: {error}.") from None


def _amount(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a number from 0 up")
    return float(text)


def _total(entries: list[Entry]) -> str:
    return f"{len(entries)} entries, {sum(entry.size for entry in entries) / _MB:.1f} MB"
