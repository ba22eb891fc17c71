"""The user's toggles and environment variables, validated."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from ..engines import ENGINES

ENGINE_CHOICES = ("auto", *ENGINES)
FIRST_RUN_CHOICES = ("background", "wait")


@dataclass(frozen=True)
class Settings:
    engine: str = "auto"
    first_run: str = "background"

    def __post_init__(self) -> None:
        for name, value, choices in (
            ("engine", self.engine, ENGINE_CHOICES),
            ("first_run", self.first_run, FIRST_RUN_CHOICES),
        ):
            if value not in choices:
                raise ValueError(f"Unknown {name} {value!r}. Choose one of: {', '.join(choices)}.")

    def require_engine(self, device_type: str) -> None:
        reason = None if self.engine == "auto" else ENGINES[self.engine].missing(device_type)
        if reason is not None:
            raise RuntimeError(f"The engine {self.engine} is not available; auto works without it. {reason}")


def is_strict() -> bool:
    return os.environ.get("SLIPSTREAM_STRICT", "") not in ("", "0")


def cache_folder(default: Path | None) -> Path:
    chosen = os.environ.get("SLIPSTREAM_CACHE_DIR")
    if chosen:
        return Path(chosen).expanduser().absolute()
    user_cache = os.environ.get("LOCALAPPDATA") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return default or Path(user_cache) / "slipstream"
