"""The nodes: schemas, and bodies that hand over to `modules/host`."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from ..modules.host import routes
from .compare import SlipstreamCompare
from .loaders import SlipstreamCheckpointLoader, SlipstreamControlNetLoader
from .speedups import SlipstreamControlNet, SlipstreamModel, SlipstreamVAE


class SlipstreamExtension(ComfyExtension):
    async def on_load(self) -> None:
        routes.connect()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            SlipstreamModel,
            SlipstreamControlNet,
            SlipstreamVAE,
            SlipstreamCheckpointLoader,
            SlipstreamControlNetLoader,
            SlipstreamCompare,
        ]
