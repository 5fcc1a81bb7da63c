"""Take a setting from a pin, from an earlier measurement or from a new one, and carry it out."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import weakref
from pathlib import Path
from typing import TypedDict

from torch import nn

from .....errors import QuenchError
from .....goals import GOALS, KEPT, Choice, Decision
from .....kernels.store import cache_dir, remembered
from .....quant.calibration import Calibration
from .....quant.options import one_of, whole_number
from .....tuning.search import STEPS, Search
from .....tuning.settings import INPUT, W4A4, Setting, space_for
from .....tuning.trials import MAX_ERRORS, TrialRow, table
from ...features.optimize import LAST_RESULT, naming_this_node, noting
from ...patcher.record import record_of
from ...protocols import Conditioning, Latent, Patcher
from ..calibrate import calibrate
from .candidates import Candidates
from .identity import key_for
from .runner import HostRunner
from .trajectory import Trajectory

_calibrations: weakref.WeakKeyDictionary[nn.Module, tuple[Path, Calibration]] = weakref.WeakKeyDictionary()  # by tree


class Measurement(TypedDict):
    """As it is stored."""

    pin: str
    max_error: float
    seconds: float
    trials: list[TrialRow]


def choose(
    source: Patcher,
    goal: str,
    conditioning: Conditioning | None,
    latent: Latent | None,
    max_error: float = 0.0,
    remeasure: int = 0,
    pin: str = "",
) -> Patcher:
    try:
        return _Chooser(source, goal, conditioning, latent, max_error, remeasure).run(pin.strip())
    except QuenchError as error:
        raise QuenchError(naming_this_node(error)) from error


class _Chooser:
    def __init__(
        self,
        source: Patcher,
        goal: str,
        conditioning: Conditioning | None,
        latent: Latent | None,
        max_error: float,
        remeasure: int,
    ) -> None:
        self._source, self._goal = source, one_of("goal", goal, GOALS)
        if isinstance(max_error, bool) or not isinstance(max_error, int | float) or not 0 <= max_error <= 1:
            raise QuenchError(
                f"max_error: {max_error!r:.40} is not allowed. Use 0 (the goal's) or a share, such as 0.03."
            )
        self._max_error = max_error or MAX_ERRORS[self._goal]
        self._remeasure = whole_number("remeasure", remeasure, 0, "0, or a higher number to measure again")
        self._conditioning, self._latent = conditioning, latent
        self._calibration: Calibration | None = None
        self._measured_now = False

    @functools.cached_property
    def _candidates(self) -> Candidates:
        return Candidates(self._source, self._calibrated)

    @functools.cached_property
    def _trajectory(self) -> Trajectory:
        if not self._conditioning or not self._latent:
            name = "latent" if self._conditioning else "conditioning"
            raise QuenchError(
                f"{name}: it is empty or not connected. Measuring and W4A4_SVD need both the conditioning and the "
                "latent that the sampler gets. Connect both, or neither."
            )
        return Trajectory(self._source, self._conditioning, self._latent)

    @functools.cached_property
    def _key(self) -> str:
        asked = {"goal": self._goal, "max_error": self._max_error, "remeasure": self._remeasure}
        return key_for(self._candidates, self._trajectory.values, **asked)

    def run(self, pin: str) -> Patcher:
        candidates = self._candidates
        try:
            found: Measurement | None = None if pin else remembered(self._key, self._measure, _is_whole)
            setting = candidates.allowed(Setting.parse(found["pin"] if found else pin))
            model = self._made(setting)
        except BaseException:
            candidates.drop()
            raise
        if setting.weights == W4A4:
            self._keep_calibration()
        text = self._text(found) if found else f"Pinned: {setting}"
        choices = (
            Choice(KEPT, "an earlier node set it") if name in candidates.settled else Choice(value, "")
            for name, value in setting._asdict().items()
        )
        # A later Quench Optimize starts from this record, if it takes the choice of matmul back.
        before = candidates.before or (record_of(model) if setting.weights == KEPT else None)
        facts = {**(found or {}), "pin": str(setting), "measured": self._measured_now, "text": text}
        return noting(
            model.clone(), self._goal, candidates.machine, candidates.model, Decision(*choices), before, facts
        )

    def _made(self, setting: Setting) -> Patcher:
        state, key = vars(self._source), (setting, setting.weights == W4A4 and self._key)
        if setting.storage == INPUT.storage:
            self._candidates.drop()
        if state.get(LAST_RESULT, (None,))[0] != key:
            state.pop(LAST_RESULT, None)
            model = self._candidates.make(setting)
            if setting == INPUT:
                return model
            state[LAST_RESULT] = key, model
        return state[LAST_RESULT][1]

    def _measure(self) -> Measurement:
        candidates = self._candidates
        vars(self._source).pop(LAST_RESULT, None)
        runner = HostRunner(candidates, self._trajectory)
        space = space_for(self._goal, candidates.machine, candidates.model)
        search = Search(space, runner, self._max_error, self._goal == "smallest")
        chosen, self._measured_now = search.run(), True
        candidates.make(chosen.setting)  # inside, so that a cancel meanwhile stores nothing
        rows = [trial.row(search.trials[INPUT], chosen) for trial in search.trials.values()]
        return {"pin": str(chosen.setting), "max_error": self._max_error, "seconds": runner.seconds, "trials": rows}

    def _text(self, found: Measurement) -> str:
        (chosen,) = (row for row in found["trials"] if row["chosen"])
        limit = f"max_error {found['max_error']:.3g}"
        if chosen["input"]:
            verdict = f"Nothing within {limit} beat the input MODEL beyond the noise of the timing, so it is returned."
        else:
            verdict = (
                f"{chosen['speedup']:.2f}x as fast as the input, with an error of {chosen['error']:.1%} ({limit})."
            )
        when = (
            f"Measured in {found['seconds']:.0f} s, apart from compiling."
            if self._measured_now
            else "Measured earlier."
        )
        return "\n".join(
            [verdict, f"Pin: {found['pin']}", table(found["trials"]), f"{when} Raise remeasure to measure again."]
        )

    @property
    def _calibration_path(self) -> Path:
        return cache_dir() / "calibrations" / f"{hashlib.sha256(self._key.encode()).hexdigest()[:24]}.safetensors"

    def _calibrated(self) -> Calibration:
        """The one that was measured with, if that is kept: another prompt must not change the weights."""
        path = self._calibration_path
        if self._calibration is None and (kept := _calibrations.get(self._source.model)) and kept[0] == path:
            self._calibration = kept[1]
        if self._calibration is None:
            with contextlib.suppress(QuenchError):
                self._calibration = Calibration.load(path)
        if self._calibration is None:
            self._calibration, _ = calibrate(
                self._source, conditioning=self._conditioning, latent=self._latent, steps=STEPS
            )
        return self._calibration

    def _keep_calibration(self) -> None:
        if self._calibration is not None:
            path = self._calibration_path
            _calibrations[self._source.model] = path, self._calibration
            with contextlib.suppress(QuenchError, OSError):  # it is there already, or is made again after a restart
                path.parent.mkdir(parents=True, exist_ok=True)
                self._calibration.save(path)


def _is_whole(found: Measurement) -> bool:
    try:
        Setting.parse(found["pin"])
        table(found["trials"])
    except (QuenchError, AttributeError):
        return False
    return sum(row["chosen"] for row in found["trials"]) == 1 and isinstance(found["max_error"], int | float)
