"""Everything that relies on ComfyUI: where we attach, and what we know of its layers."""
