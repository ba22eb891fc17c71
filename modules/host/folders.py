"""Where ComfyUI keeps the cache."""

from __future__ import annotations

from pathlib import Path

import folder_paths


def cache_folder() -> Path:
    # Entries are executable, and HTTP cannot reach a system user's folder.
    return Path(folder_paths.get_system_user_directory("slipstream"))
