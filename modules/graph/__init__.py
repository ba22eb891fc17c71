"""From a module call to a stored, rewritten ATen graph."""
