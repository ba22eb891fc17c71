"""`run.py train`: trains a small model of `fixture_nodes/trained.py` from a fixed seed, and saves its weights."""

from __future__ import annotations

import argparse
import gzip
import importlib
import random
from typing import Any

import safetensors.torch
import torch

from . import pictures
from .imports import import_host
from .weights import randomise

_STEPS = {"unet": 1800, "transformer": 2400}
_BATCHES = {"unet": 16, "transformer": 32}
_UNCONDITIONED = 0.15


def main() -> None:
    parser = argparse.ArgumentParser(prog="run.py train", description=__doc__)
    parser.add_argument("kind", choices=list(_STEPS))
    kind = parser.parse_args().kind
    import_host()
    importlib.import_module("comfy.model_management").in_training = True  # type: ignore[attr-defined]
    trained = importlib.import_module("tools.fixture_nodes.trained")
    torch.manual_seed(0)
    chance = random.Random(0)
    model = trained.untrained(kind)
    network = randomise(model.diffusion_model).requires_grad_()
    for name, parameter in network.named_parameters():
        if "mod" in name or name.startswith(("out.2", "final_layer")):  # Starts near the identity.
            parameter.data *= 0.1
    optimisers = _optimisers(network)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(each, lambda step: min((step + 1) / 30, 1, 1.6 * (1 - step / _STEPS[kind])))
        for each in optimisers
    ]
    for step in range(_STEPS[kind]):
        captions = [pictures.caption(chance) for _ in range(_BATCHES[kind])]
        images = torch.stack([pictures.draw(text, chance) for text in captions])
        tokens = torch.stack([trained.embed(text * (chance.random() > _UNCONDITIONED)) for text in captions])
        # Flux adds to its inputs in place, after autograd has saved them.
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x if x.is_leaf else x.clone(), lambda x: x):
            loss = _loss(model, images, tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            schedule.step()
        network.zero_grad()
        if step % 100 == 0:
            print(f"step {step} of {_STEPS[kind]}: loss {loss.item():.4f}", flush=True)
    state = {name: tensor.half().contiguous() for name, tensor in network.state_dict().items()}
    trained.weights_path(kind).write_bytes(gzip.compress(safetensors.torch.save(state), mtime=0))


def _optimisers(network: torch.nn.Module) -> list[torch.optim.Optimizer]:
    """Muon, which takes matrices only, needs a fraction of Adam's steps."""
    matrices, others = (
        [weight for weight in network.parameters() if (weight.ndim == 2) == is_matrix] for is_matrix in (True, False)
    )
    return [
        torch.optim.Muon(matrices, lr=3e-3, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=2e-3, betas=(0.9, 0.95), weight_decay=0.01),
    ]


def _loss(model: Any, images: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Through ComfyUI's own scaling. For both models this is the error of the predicted velocity."""
    sampling, is_unet = model.model_sampling, not hasattr(model.diffusion_model, "vector_in")
    sigmas = sampling.sigmas[(torch.rand(len(images)) * len(sampling.sigmas)).long()].clamp(min=0.01)
    sigma = sigmas[:, None, None, None]
    noisy = images * (1 if is_unet else 1 - sigma) + sigma * torch.randn_like(images)
    denoised = model.apply_model(noisy, sigmas, c_crossattn=tokens, y=None if is_unet else tokens.mean(1))
    return ((denoised - images).square() * (1 / sigma**2 + is_unet)).mean()
