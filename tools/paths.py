"""Where things are."""

from __future__ import annotations

import os
from pathlib import Path

PACK = Path(__file__).resolve().parents[1]
# Ignored by git: the environment, the fetched ComfyUI and the generated models.
WORK = Path(os.environ.get("SLIPSTREAM_DEV_DIR") or PACK / ".dev")
FETCHED_HOST = WORK / "ComfyUI"


def host() -> Path:
    """The ComfyUI named by COMFYUI_PATH, or the one around this pack, or else the place for the pinned one."""
    if named := os.environ.get("COMFYUI_PATH"):
        if not _is_host(Path(named)):
            raise SystemExit(f"COMFYUI_PATH is {named}, which holds no ComfyUI: main.py or comfy/ is missing.")
        return Path(named).resolve()
    return PACK.parent.parent if _is_host(PACK.parent.parent) else FETCHED_HOST


def _is_host(folder: Path) -> bool:
    return (folder / "main.py").is_file() and (folder / "comfy").is_dir()
