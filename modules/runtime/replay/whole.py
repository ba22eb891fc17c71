"""A model's calls: by its own Python and its regions until a form of call is calm, then recorded, then replayed."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ...graph.blueprint import OwnCall, Structure
from ...graph.errors import Uncapturable
from .. import check, status
from ..library import remember
from ..region import refuse_unsupported_modes
from ..run import Run, current
from ..settings import replay_seconds
from . import holdings
from .arguments import Arguments
from .contest import Contest, timed
from .model import Model
from .playback import Playback
from .recording import Recording, record

_MAX_COURSES = 16
_MAX_RECORDINGS = 6  # A course is recorded again whenever an engine or a global has changed.
_MAX_MOVES = 3  # Of the weights, in one run.
_NOT_REPLAYED = object()


@dataclass(eq=False)
class Course:
    """What is known of one form of call, on one structure and one form of weights."""

    recording: Recording | None = None
    refusal: str | None = None
    was_calm: bool = False
    recordings: int = 0  # Since one last served a later run than its own.


@dataclass
class _State:
    """Of one model in one run."""

    refusal: str | None = None
    model: Model | None = None
    moves: int = 0
    courses: dict[Any, Course] = field(default_factory=dict)
    playbacks: dict[Course, Playback] = field(default_factory=dict)


class Whole(OwnCall):
    def __init__(self, module: nn.Module, name: str) -> None:
        self._module = weakref.ref(module)  # A tree must not keep its model alive.
        self._name = name
        self._structures: dict[nn.Module, Structure] = {}
        self._contest = Contest(name)
        self._is_short: dict[Any, bool] = {}
        self._courses: dict[Any, Course] = {}

    @property
    def module(self) -> nn.Module:
        return self._module()  # type: ignore[return-value]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        usual = functools.partial(self.module._call_impl, *args, **kwargs)
        run = None if torch.compiler.is_dynamo_compiling() else current.run
        if run is None or current.is_inside_whole or not torch.is_inference_mode_enabled():
            return usual()
        state = holdings.of(run).setdefault(self, _State())
        current.is_inside_whole = True
        try:
            try:
                arguments = self._admit(run, state, args, kwargs)
            except Uncapturable as obstacle:
                run.tally.replay_obstacle, result = str(obstacle), _NOT_REPLAYED
            else:
                result = self._call(run, state, arguments, usual)
            return self._contest.call(usual, [*args, *kwargs.values()], run) if result is _NOT_REPLAYED else result
        finally:
            current.is_inside_whole = False

    def _admit(self, run: Run, state: _State, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if not replay_seconds():
            raise Uncapturable("SLIPSTREAM_REPLAY_SECONDS is 0")
        if obstacle := state.refusal or run.host.recording():
            raise Uncapturable(obstacle)
        refuse_unsupported_modes()
        hidden = current.hidden_argument and current.hidden_argument()
        return Arguments((*args, hidden), kwargs, run.host)

    def _call(self, run: Run, state: _State, arguments: Arguments, usual: Callable[[], Any]) -> Any:
        key = arguments.key, run.settings, run.library, torch.get_default_dtype()
        if not self._is_short.get(key):
            result, seconds = timed(usual, arguments.tensors)
            remember(self._is_short, key, seconds < replay_seconds())
            return result
        while (model := self._model(run, state)) is not None:
            with model.held() as is_unchanged:
                course = self._course(key, state, model)
                if is_unchanged and course.recording and course.recording.is_current(run):
                    return self._replay(course, run, state, arguments, usual)
            if is_unchanged:  # Outside, since the usual way may need the memory that held weights take.
                return self._learn(course, run, state, arguments, usual)
            state.model, state.moves = None, state.moves + 1
        run.tally.replay_obstacle = state.refusal
        return _NOT_REPLAYED

    def _model(self, run: Run, state: _State) -> Model | None:
        if state.model is None:
            state.courses.clear()
            state.playbacks.clear()
            try:
                if state.moves >= _MAX_MOVES:
                    raise Uncapturable("its weights keep moving, or it keeps changing its attributes")
                state.model = Model(self.module, run.host, self._structures)
            except Uncapturable as obstacle:
                state.refusal = str(obstacle)
        return state.model

    def _course(self, key: Any, state: _State, model: Model) -> Course:
        if key not in state.courses:
            latest = self._courses.pop((key, model.key), Course())
            state.courses[key] = self._courses[key, model.key] = latest
            if len(self._courses) > _MAX_COURSES:
                del self._courses[next(iter(self._courses))]
        return state.courses[key]

    def _learn(self, course: Course, run: Run, state: _State, arguments: Arguments, usual: Callable[[], Any]) -> Any:
        """A call is recorded after a calm one: no block was in doubt, and the model was left as it was found."""
        assert state.model is not None
        state.playbacks.pop(course, None)
        if course.recording is not None:  # An engine or a global has changed.
            course.recording, course.was_calm = None, False
        if course.recordings >= _MAX_RECORDINGS:
            course.refusal = course.refusal or "what it depends on keeps changing"
        if course.refusal is not None:
            run.tally.replay_obstacle = course.refusal
            return _NOT_REPLAYED
        doubts, made = run.tally.doubts, None
        if course.was_calm:
            course.recordings += 1
            result, made = record(usual, arguments, state.model.weights, run)
        else:
            result = usual()
        with state.model.held() as is_unchanged:
            course.was_calm = is_unchanged and run.tally.doubts == doubts
        if course.was_calm and isinstance(made, Recording):
            course.recording = made
            self._playback(course, run, state).remember(arguments.tensors)
        elif course.was_calm and isinstance(made, str):
            course.refusal = run.tally.replay_obstacle = made
        return result

    def _playback(self, course: Course, run: Run, state: _State) -> Playback:
        assert state.model is not None and course.recording is not None
        if course not in state.playbacks:
            state.playbacks[course] = Playback(course.recording, state.model.weights, run.host.spare_bytes)
        return state.playbacks[course]

    def _replay(self, course: Course, run: Run, state: _State, arguments: Arguments, usual: Callable[[], Any]) -> Any:
        """A tape writes to nothing that the caller sees, so after any failure the usual way is still open."""
        recording = course.recording
        assert recording is not None
        run.host.poll()
        if course not in state.playbacks:
            course.recordings = 0
        playback, flaw = self._playback(course, run, state), None
        try:
            result, write = arguments.outcome(recording.effects, playback(arguments.tensors))
        except (torch.OutOfMemoryError, MemoryError):
            state.refusal = "memory ran out"
            state.playbacks.clear()
            return _NOT_REPLAYED
        except Exception as error:
            status.log.debug("Slipstream's replay failed.", exc_info=True)
            result, flaw = _NOT_REPLAYED, f"its replay failed: {status.describe_error(error)}"
        if flaw is None and playback.form not in recording.checked_forms:
            ours, result = result, usual()
            if (flaw := check.difference(ours, result, arguments.tensors, "exact")) is None:
                recording.checked_forms |= {"plain", playback.form}  # Its steps are those of every other form.
                return result
            flaw = f"its replay failed the first-use check: {flaw}"
        if flaw is not None:
            del state.playbacks[course]
            if playback.form == "graph":
                recording.graph_obstacle = flaw
            else:
                course.recording, course.refusal = None, flaw
            run.report(self._name, flaw, is_failure=True)
            return result
        write()
        run.count_replay(recording.uses, recording.reasons, playback.form == "graph", playback.graph_obstacle)
        return result
