"""`torch.compile` as a careful user sets it up by hand. It changes the model for good, so it needs its own server."""

from __future__ import annotations

from typing import Any

import torch

from .registry import fixture


def _compile(network: torch.nn.Module, mode: str) -> None:
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d) and mode != "default":
            layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    options = dict(torch._inductor.list_mode_options(mode))
    # Each run's options hold new ids, which would compile it again.
    options["guard_filter_fn"] = lambda guards: ["transformer_options" not in guard.name for guard in guards]
    network.compile(dynamic=False, options=options)


@fixture("CompileModel", "MODEL")
def _model(model: Any, mode: str) -> Any:
    _compile(model.model.diffusion_model, mode)
    return model


@fixture("CompileControlNet", "CONTROL_NET")
def _control_net(control_net: Any, mode: str) -> Any:
    _compile(control_net.control_model, mode)
    return control_net


@fixture("CompileVAE", "VAE")
def _vae(vae: Any, mode: str) -> Any:
    _compile(vae.first_stage_model.decoder, mode)
    return vae
