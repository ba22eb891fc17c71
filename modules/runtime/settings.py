"""The user's toggles and environment variables, validated."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from ..engines import ENGINES

CHOICES = {
    "engine": ("auto", *(name for name, engine in ENGINES.items() if engine.is_selectable)),
    "first_run": ("background", "wait"),
    "precision": ("exact", "fast", "8bit"),
    "step_cache": ("off", "light", "medium", "strong"),
}
MAX_CACHE_INTERVAL = 1000


@dataclass(frozen=True)
class Settings:
    engine: str = "auto"
    first_run: str = "background"
    precision: str = "exact"
    step_cache: str = "off"
    cache_interval: int = 0  # 0 leaves the choice of steps to the error budget.

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"Unknown {name} {getattr(self, name)!r}. Choose one of: {', '.join(choices)}.")
        if not 0 <= self.cache_interval <= MAX_CACHE_INTERVAL:
            raise ValueError(f"cache_interval must be from 0 to {MAX_CACHE_INTERVAL}, not {self.cache_interval}.")

    @property
    def has_fixed_interval(self) -> bool:
        return self.cache_interval > 0

    @property
    def may_lose(self) -> bool:
        """Whether stock runs where it is faster. Timing is noisy, and `wait` promises repeatable bits."""
        return self.engine == "auto" and self.first_run != "wait"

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


def max_cache_bytes() -> int:
    return int(_positive_number("SLIPSTREAM_CACHE_MB", 2048) * 2**20)


def compile_seconds() -> float:
    return _positive_number("SLIPSTREAM_COMPILE_SECONDS", 900)


def replay_seconds() -> float:
    """In a longer call Python's share is small, and the first-use check would cost more than replays save."""
    variable = "SLIPSTREAM_REPLAY_SECONDS"
    return 0 if os.environ.get(variable) == "0" else _positive_number(variable, 0.5)


def _positive_number(variable: str, default: float) -> float:
    text = os.environ.get(variable) or str(default)
    if not (text.replace(".", "", 1).isdecimal() and float(text) > 0):
        raise ValueError(f"{variable} must be a number above 0, not {text!r}.")
    return float(text)
