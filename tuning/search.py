"""The search for the fastest setting within an error: one change at a time, and within a budget."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from ..goals import OFF
from .settings import INPUT, W4A4, Setting, Space
from .trials import TOO_ROUGH, Trial, noise_of

LEAST_SECONDS = 5.0  # for quantizing and loading too, where steps take milliseconds
SCHEDULE, LEVELS = 20, (0, 6, 12, 18)  # the steps of a generation, and those whose noise levels are tried
STEPS = len(LEVELS)  # of a trial
BUDGET = 3 * SCHEDULE  # in steps of the input MODEL
TIMED_STEPS = 3  # timed steps of a later turn
_RESERVE = 2 * (TIMED_STEPS + 1)  # steps for a turn each of the input and the leader
_MOST_ROUNDS = 4
_CLOSE = 1.15  # times the leader's time, up to which a candidate is timed again
_LOSING = 1.3  # likewise, beyond which it is not varied
_HOPELESS = 1.5  # likewise, beyond which its trial is broken off


class CandidateRunner(Protocol):
    """It holds the weights of one `storage` beside the input's."""

    step_seconds: float  # spent in steps, without compiling

    @property
    def other_seconds(self) -> float:
        """Spent on quantizing and loading."""

    def first_turn(self, trial: Trial, max_error: float, max_seconds: float) -> None:
        """Fill in the trial. One that passes a limit, for its error or for a step, may be broken off with a reason."""

    def turn(self, trial: Trial) -> None:
        """Time TIMED_STEPS more steps."""


class Search:
    def __init__(self, space: Space, runner: CandidateRunner, max_error: float, prefers_small: bool = False) -> None:
        self._space, self._runner, self._max_error, self._prefers_small = space, runner, max_error, prefers_small
        self.trials: dict[Setting, Trial] = {}
        self._held = INPUT.storage

    def run(self) -> Trial:
        """The chosen one."""
        self._try(INPUT)
        while setting := next((each for each in self._candidates() if self._is_open(each)), None):
            if len(self.trials) > 1 and not self._affords(STEPS + 2 + _RESERVE, setting):
                self.trials[setting] = Trial(setting, reason="not tried: the time for measuring was used up")
                break
            self._try(setting)
        self._time_interleaved()
        self.trials |= {setting: Trial(setting, reason=why) for setting, why in self._space.left_out.items()}
        return self._chosen()

    def _try(self, setting: Setting) -> None:
        limit = _HOPELESS * self._running()[0].time if self.trials else float("inf")
        trial = self.trials[setting] = Trial(setting)
        self._held = self._held if setting.storage == INPUT.storage else setting.storage
        self._runner.first_turn(trial, self._max_error, limit)
        if not trial.reason and (trial.error or 0) > self._max_error:
            trial.reason = TOO_ROUGH

    def _running(self) -> list[Trial]:
        """Fastest first."""
        return sorted((trial for trial in self.trials.values() if not trial.reason), key=lambda trial: trial.time)

    def _candidates(self) -> Iterator[Setting]:
        """Those that need no new weights come first, as weights that were dropped are not made again."""
        space, leader = self._space, self._running()[0]
        yield space.first
        if self.trials[space.first].reason:
            yield space.first._replace(compile=OFF)
        held = [each for each in self._running() if each.setting.storage == self._held and each.setting != INPUT]
        anchors = [each.setting for each in held[:1] if each.time <= _LOSING * leader.time]
        anchors += [leader.setting] * (leader.setting.storage == INPUT.storage)
        yield from _varied(anchors, space.changes)
        made = {setting.storage for setting in self.trials} - {INPUT.storage}
        for (weights, matmul), offload in space.storages.items():
            # Float activations are for when rounded ones cost too much error, or where smaller weights are the gain.
            plain = matmul == OFF and self._is_exact_enough(Setting(weights, "auto")) and not space.streams
            if (weights, matmul) not in made and not plain:
                yield leader.setting._replace(weights=weights, matmul=matmul, offload=offload)
        yield from _varied([each for each in anchors if each == leader.setting], space.last_changes)

    def _is_exact_enough(self, setting: Setting) -> bool:
        failed = (trial.setting for trial in self.trials.values() if trial.reason == TOO_ROUGH)
        return not any(map(setting.is_as_rough_as, failed))

    def _is_open(self, setting: Setting) -> bool:
        return setting not in self.trials and self._is_exact_enough(setting)

    def _affords(self, steps: float, setting: Setting = INPUT) -> bool:
        """Other weights are taken to cost what the dearest did, and that again for going back to the leader's."""
        runner, step = self._runner, self.trials[INPUT].time
        dearest = max(trial.quantize_seconds for trial in self.trials.values() if trial.setting.weights != W4A4)
        other = runner.other_seconds + (0 if setting.storage in (self._held, INPUT.storage) else 2 * dearest)
        stepping = runner.step_seconds + steps * step
        return stepping <= BUDGET * step and stepping + other <= max(BUDGET * step, LEAST_SECONDS)

    def _time_interleaved(self) -> None:
        """So that a change in the machine's speed touches the input and the best few alike."""
        storages = [trial.setting.storage for trial in self._running() if trial.setting != INPUT][:1]
        for number in range(_MOST_ROUNDS):
            others = [each for each in self._running() if each.setting.storage in (*storages, INPUT.storage)]
            if not (others := [each for each in others if each.setting != INPUT]):
                return
            best, reference = others[0], self.trials[INPUT]
            rivals = [each for each in others[1:2] if each.time <= _CLOSE * best.time]
            decided = number and self._beats_input(best)
            if best.time > _CLOSE * reference.time or (decided and not rivals):
                return
            timed = [best, *rivals] if decided else [reference, best, *rivals]
            while timed[1:] and not self._affords(
                (TIMED_STEPS + 1) * sum(each.time for each in timed) / reference.time
            ):
                timed.pop()
            for trial in timed if timed[1:] else ():
                self._runner.turn(trial)

    def _beats_input(self, trial: Trial) -> bool:
        return trial.beats(self.trials[INPUT], noise_of(self.trials.values()))

    def _chosen(self) -> Trial:
        """Among those that are as fast as the fastest, the smallest if that counts, the closest, and then the first."""
        if not (winners := list(filter(self._beats_input, self._running()))):
            return self.trials[INPUT]
        equal = [trial for trial in winners if trial.time <= 1.02 * winners[0].time]
        if self._prefers_small:
            equal = [trial for trial in equal if trial.weight_bytes == min(each.weight_bytes or 0 for each in equal)]
        least = min(trial.error or 0 for trial in equal)
        return next(trial for trial in self.trials.values() if trial in equal and (trial.error or 0) <= 1.1 * least)


def _varied(settings: list[Setting], changes: tuple[tuple[str, str], ...]) -> Iterator[Setting]:
    return (setting._replace(**{name: value}) for setting in settings for name, value in changes)
