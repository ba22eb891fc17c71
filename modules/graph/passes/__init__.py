"""Graph rewrites, shared by all engines. They run once, between capture and the store."""

from __future__ import annotations

from torch import fx

from . import cleanup, fusion, layout, mutation, projections


def rewrite(graph: fx.Graph) -> None:
    """Needs `meta["val"]` on every node, and `Tracer.computing_shapes`."""
    is_pure = mutation.make_pure(graph)
    cleanup.remove_dead_code(graph)
    # Layout is invisible to pure code only: with writes, it decides which tensors share memory.
    channels_last = is_pure and layout.prefer_channels_last(graph)
    fusion.fuse(graph, is_pure, channels_last)
    if is_pure:
        cleanup.remove_copies_of_inputs(graph)
        cleanup.shorten_reshapes(graph)
        cleanup.remove_dead_code(graph)
        projections.join_projections(graph)
    cleanup.remove_dead_code(graph)
    layout.keep_outputs_fresh(graph)
    graph.lint()
