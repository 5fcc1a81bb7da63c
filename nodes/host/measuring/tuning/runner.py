"""Run candidates for the search: their errors, their times, and what became of those that failed."""

from __future__ import annotations

import collections
import contextlib
import math
import statistics
import time
from collections.abc import Iterator

import comfy.model_management as management
import comfy.utils

from .....errors import QuenchError
from .....kernels.gpu.probe import brief, out_of_memory
from .....tuning.search import BUDGET, STEPS, TIMED_STEPS
from .....tuning.settings import BLOCKS, BOTH, INPUT, W4A4
from .....tuning.trials import TOO_ROUGH, Prediction, Trial, prediction_error
from ...call.faults import RefusesALostCard
from ...call.plan import plan_of
from ...protocols import Patcher
from .candidates import Candidates
from .trajectory import Trajectory

_CAPTURING = 3  # steps before blocks are replayed as CUDA graphs, in each run


class HostRunner:
    def __init__(self, candidates: Candidates, trajectory: Trajectory) -> None:
        self._candidates, self._trajectory = candidates, trajectory
        self._expected: list[Prediction] = []
        self._progress, self._steps = comfy.utils.ProgressBar(BUDGET), 0
        self._start, self._waited, self.step_seconds = time.perf_counter(), 0.0, 0.0

    @property
    def seconds(self) -> float:
        """Without the waits for compiling, and for fitting W4A4."""
        return time.perf_counter() - self._start - self._waited

    @property
    def other_seconds(self) -> float:
        return self.seconds - self.step_seconds

    def first_turn(self, trial: Trial, max_error: float, max_seconds: float) -> None:
        is_input, found, times = trial.setting == INPUT, list[Prediction](), list[float]()

        def step(seconds: float, prediction: Prediction) -> bool:
            self._note(times, seconds)
            if len(found) < STEPS:
                found.append(prediction)
            expected = found if is_input else self._expected
            if not math.isfinite(least := prediction_error(found, expected)):
                trial.error, trial.reason = None, "it gave NaN or infinity"
                return False
            trial.error, timed = prediction_error(found, expected[: len(found)]), len(times) - warm
            if least > max_error:
                trial.reason = TOO_ROUGH
            elif 0 < timed < TIMED_STEPS and min(times) > max_seconds * (
                2 if timed == 1 else 1
            ):  # one step may be unlucky
                trial.reason = "dropped early, as it is slow"
            return timed < (1 if trial.reason else TIMED_STEPS)

        warm = 1
        with self._failing(trial):
            model = self._made(trial)
            warm = _warm_steps(model)
            self._trajectory.run(model, step)
            trial.reason = trial.reason or _not_compiled(model, trial)
        trial.seconds = times[warm:]
        if trial.seconds:
            trial.compile_seconds = max(0.0, sum(times[:warm]) - warm * statistics.median(trial.seconds))
        if is_input:
            self._expected = found
            if trial.reason:
                raise QuenchError(
                    "conditioning and latent: the input MODEL gives NaN or infinity for them, so there is nothing to "
                    "compare with. Check that the workflow makes a picture without Quench Optimize."
                )
        self._waited += (compiling := trial.compile_seconds if trial.seconds else sum(times[:warm]))
        self.step_seconds += sum(times) - compiling

    def turn(self, trial: Trial) -> None:
        times: list[float] = []
        with self._failing(trial):
            model = self._made(trial)
            warm = _warm_steps(model)
            self._trajectory.run(model, lambda seconds, _: self._note(times, seconds) < warm + TIMED_STEPS)
            trial.seconds += times[warm:]
        self.step_seconds += sum(times)

    def _made(self, trial: Trial) -> Patcher:
        start, model = time.perf_counter(), self._candidates.make(trial.setting)
        self._waited += time.perf_counter() - start if trial.setting.weights == W4A4 else 0.0
        trial.weight_bytes = model.model_size()
        trial.quantize_seconds = 0.0 if trial.setting.storage == INPUT.storage else self._candidates.quantize_seconds
        return model

    def _note(self, times: list[float], seconds: float) -> int:
        times.append(seconds)
        self._steps += 1
        self._progress.update_absolute(min(self._steps, BUDGET - 1))
        return len(times)

    @contextlib.contextmanager
    def _failing(self, trial: Trial) -> Iterator[None]:
        """A cancel is no Exception, and passes."""
        try:
            yield
        except Exception as error:
            if RefusesALostCard.remedy or (trial.setting == INPUT and isinstance(error, QuenchError)):
                raise
            if trial.setting == INPUT:
                raise _unsuitable(error) from error
            trial.reason = "it ran out of memory" if out_of_memory(error) else f"it failed: {brief(error)}"
        else:
            return
        management.unload_all_models()
        management.soft_empty_cache()


def _warm_steps(model: Patcher) -> int:
    return _CAPTURING if model.load_device.type == "cuda" and plan_of(model).compiler else 1


def _not_compiled(model: Patcher, trial: Trial) -> str:
    compiler = plan_of(model).compiler
    blocks = compiler.history.blocks if compiler and trial.setting.compile in (BLOCKS, BOTH) else {}
    if not blocks or None in blocks.values():
        return ""
    return f"no block was compiled: {collections.Counter(blocks.values()).most_common(1)[0][0]}"[:200]


def _unsuitable(error: Exception) -> QuenchError:
    if out_of_memory(error):
        return QuenchError(
            "latent: the input MODEL runs out of memory at this size, so there is nothing to compare with. Measure on "
            "a smaller latent, or disconnect conditioning and latent."
        )
    return QuenchError(
        f"conditioning: this MODEL cannot sample it with this latent ({brief(error)}). Connect the positive "
        "conditioning and the latent that the sampler gets, from this model's own text encoder."
    )
