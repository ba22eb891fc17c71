"""Small instances of ComfyUI's own model classes. Call `tools.imports.import_host` before building one."""

from . import audio, controls, image, shapes, unets, vaes, video
from .entry import Architecture

_GROUPS = (unets, image, video, audio, shapes, controls, vaes)
_ENTRIES = [entry for group in _GROUPS for entry in group.ENTRIES.items()]
ARCHITECTURES: dict[str, Architecture] = dict(sorted(_ENTRIES, key=lambda entry: not entry[1].is_named))
