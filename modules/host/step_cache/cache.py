"""The step cache of one sampling run. It gives each model call to its stream, and checks that skipping is sound."""

from __future__ import annotations

import collections
import math
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...runtime import check, status
from ...runtime.settings import Settings
from .forecast import Step, sample
from .passage import Choose, Deviation, Passage, Route
from .spans import Span, find_spans
from .stream import LEVELS, Moment, Stream

MIN_STEPS = 7
# Guidance magnifies a difference between conds, so later ones follow the first, within this multiple of the budget.
_SLACK_AFTER_SKIP = {None: 1.0, True: 3.0, False: 0.0}
_REPEAT_TOLERANCE = 0.02

Control = dict[str, Any] | None
RunPassage = Callable[..., tuple[Passage, Tensor]]


class StepCache:
    def __init__(self, settings: Settings, guider: Any, note: Callable[[str], None]) -> None:
        self._guider = guider
        self._settings = settings
        self._note = note
        self._spans: dict[nn.Module, list[Span]] = {}
        self._streams: dict[Any, Stream] = {}
        self._sigma = math.nan
        self._calls_at_sigma: collections.Counter[Any] = collections.Counter()
        self._first_skipped: bool | None = None  # At this sigma.
        self._lock = threading.Lock()  # With several GPUs, each cond has its own thread.
        self._is_plain = True  # No ControlNet or patch, which would have to run at every step.
        self._counted: int | None = None
        self.skipped_steps = 0

    def call(
        self,
        model: nn.Module,
        apply: Callable[[Control], Tensor],
        x: Tensor,
        sigmas: Tensor,
        control: Control,
        options: dict[str, Any],
    ) -> Tensor:
        """`apply` runs the model and gives the denoised latent."""
        if model not in self._spans:
            self._spans[model] = find_spans(model)
        sigma, schedule = float(sigmas.max()), options["sample_sigmas"].tolist() if "sample_sigmas" in options else []
        if not self._settings.has_fixed_interval and len(schedule) <= MIN_STEPS:
            self._note(f"step_cache skips nothing in a run of under {MIN_STEPS} steps")
        elif not self._spans[model]:
            self._note("step_cache finds no stack of blocks in this model")
        elif sigma > 0 and not (stream := self._stream_for(sigma, x, control, options)).is_refused:

            def run(choose: Choose | None, repeated: Passage | None = None) -> tuple[Passage, Tensor]:
                passage = Passage(self._spans[model], stream.route, choose, repeated)
                with passage.installed():
                    return passage, apply(_copy(control))

            return self._step(stream, run, x, sigma, schedule, self._spans[model])
        return apply(control)

    def _step(
        self, stream: Stream, run: RunPassage, x: Tensor, sigma: float, schedule: Any, spans: list[Span]
    ) -> Tensor:
        now, interval = self._moment(stream, x, sigma, schedule), self._settings.cache_interval
        if self._is_plain and not interval and (slope := stream.coast(now)) is not None:
            self._count(now, was_skipped=True)
            stream.skipped(now, None, denoised := x - sigma * slope)
            return denoised

        def choose(probe: Tensor) -> list[Tensor] | None:
            return stream.forecaster.results() if interval else stream.forecast(probe, now)

        try:
            passage, denoised = run(choose if stream.may_skip(now, interval) else None)
        except Deviation:
            passage, denoised = run(None)
        self._count(now, passage.was_skipped)
        if passage.was_skipped:
            stream.skipped(now, passage.probe, denoised)
        if not passage.route.forms and not passage.was_replayed:  # Skipped by us, or whole by another cache.
            return denoised
        is_new_route = not passage.was_replayed and passage.route.shapes() != (stream.route or Route()).shapes()
        if is_new_route:
            stream.route = passage.route
            stream.restart()
        if passage.probe is None or denoised.shape != x.shape:
            return self._refuse(stream, spans, denoised)
        step = Step(now.steps_left, passage.probe, denoised.clone(), (x - denoised) / sigma)
        owed = stream.ran(step, passage.results)
        if is_new_route and not _repeats(run, passage, step.denoised, x):
            return self._refuse(stream, spans, denoised)
        return denoised if interval else denoised + owed / now.pull

    def _moment(self, stream: Stream, x: Tensor, sigma: float, schedule: list[float]) -> Moment:
        later = [other for other in schedule if other < sigma * (1 - 1e-5)]
        position = sample(x)
        reach = abs(stream.sigma - sigma) / max(float(position.norm()), 1e-12)
        stream.move_to(sigma, position)
        stream.is_on_schedule &= any(math.isclose(sigma, other, rel_tol=1e-5) for other in schedule)
        level, slack = LEVELS[self._settings.step_cache], _SLACK_AFTER_SKIP[self._first_skipped]
        return Moment(max(0, len(later) - 1), 1 - max(later, default=0.0) / sigma, reach, level, slack)

    def _count(self, now: Moment, was_skipped: bool) -> None:
        """A step counts by its first call."""
        with self._lock:
            if self._first_skipped is None:
                self._first_skipped = was_skipped
            if now.steps_left != self._counted:
                self._counted = now.steps_left
                self.skipped_steps += was_skipped
                status.count("skipped_steps", int(was_skipped))

    def _refuse(self, stream: Stream, spans: list[Span], denoised: Tensor) -> Tensor:
        stream.restart()
        if len(spans) > 1:  # A later stack may be an adapter's, woven into the first.
            spans.pop()
            self._streams.clear()
        else:
            stream.is_refused = True
            self._note("step_cache is off, since this model or a patch uses what lies between its blocks")
        return denoised

    def _stream_for(self, sigma: float, x: Tensor, control: Control, options: dict[str, Any]) -> Stream:
        with self._lock:
            if sigma != self._sigma:
                # One that missed a step is out of date, and holds memory.
                self._streams = {key: s for key, s in self._streams.items() if s.sigma == self._sigma or s.is_refused}
                self._sigma, self._first_skipped = sigma, None
                self._calls_at_sigma.clear()
            patches = options.get("patches") or {}, options.get("patches_replace") or {}
            patch_counts = tuple((name, len(table)) for tables in patches for name, table in tables.items())
            # A ControlNet that starts or ends changes the deep blocks' result at once.
            controls = control is None, _active_controls(self._guider, sigma)
            self._is_plain &= control is None and not controls[1] and not any(count for _, count in patch_counts)
            key = tuple(options.get("uuids", ())), x.shape, x.device, patch_counts, controls
            self._calls_at_sigma[key] += 1  # Tiles, context windows and extra guidance call again with the same conds.
            return self._streams.setdefault((key, self._calls_at_sigma[key]), Stream(sigma))


def _repeats(run: RunPassage, recorded: Passage, expected: Tensor, x: Tensor) -> bool:
    """Whether skipping, with the very outputs that were just recorded, gives what running gave."""
    try:
        with check.same_noise(x.device):
            passage, denoised = run(lambda probe: recorded.outputs, recorded)
    except Deviation:
        return False
    scale = min(float(expected.norm()), float((x - expected).norm()))
    return passage.was_skipped and float((denoised - expected).norm()) <= _REPEAT_TOLERANCE * scale


def _copy(control: Control) -> Control:
    """The UNet takes the residuals out of their lists, and a step may have to run twice."""
    return control and {name: list(value) if type(value) is list else value for name, value in control.items()}


def _active_controls(guider: Any, sigma: float) -> tuple[bool, ...]:
    found = []
    for cond in (cond for conds in getattr(guider, "conds", {}).values() for cond in conds or ()):
        control = cond.get("control")
        while control is not None:
            start, end = getattr(control, "timestep_range", None) or (math.inf, 0.0)
            found.append(bool(end <= sigma <= start))
            control = getattr(control, "previous_controlnet", None)
    return tuple(found)
