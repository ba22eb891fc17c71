"""A cache as one file: a plain zip of its entries, which carry their own format version and checksum."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path

from .entries import ENTRY_NAME, Store, is_intact

MAX_ENTRIES = 100_000


class BundleError(Exception):
    pass


def export_bundle(store: Store, path: Path) -> int:
    """Returns the number of entries. Damaged ones are left out."""
    with zipfile.ZipFile(path, "x") as archive:
        for entry in store.entries():
            if (content := store.content(entry.key)) is not None:
                archive.writestr(f"{entry.key}.slip", content)
        return len(archive.namelist())


def import_bundle(store: Store, path: Path) -> int:
    """Writes nothing unless the whole bundle is sound, and pushes no entry out of the cache."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = _members(archive, store)
            for key, member in members.items():
                if not is_intact(key, archive.read(member)):
                    raise BundleError(f"its entry {member.filename} is damaged, or from a newer cache format")
            for key, member in members.items():
                store.put(key, archive.read(member))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise BundleError(f"it is not a readable zip file ({error})") from error
    return len(members)


def _members(archive: zipfile.ZipFile, store: Store) -> dict[str, zipfile.ZipInfo]:
    if len(archive.infolist()) > MAX_ENTRIES:
        raise BundleError(f"it holds more than {MAX_ENTRIES} files")
    members = {}
    for member in archive.infolist():
        name = ENTRY_NAME.fullmatch(member.filename)
        if name is None:
            raise BundleError(f"it holds {member.filename!r}, which is not a cache entry")
        members[name[1]] = member
    # zipfile reads no more than the declared size.
    size = sum(member.file_size for member in members.values())
    room = store.max_bytes - sum(entry.size for entry in store.entries() if entry.key not in members)
    if size > room:
        raise BundleError(
            f"it unpacks to {size / 2**20:.1f} MB, and the cache has room for {max(room, 0) / 2**20:.1f} MB."
            " Prune the cache, or raise SLIPSTREAM_CACHE_MB"
        )
    return members
