"""The search, on made-up times and errors."""

import itertools
import math
import random

import pytest
import torch

from comfyui_quench import QuenchError
from comfyui_quench.goals import GOALS, TYPES, Machine, Model
from comfyui_quench.tuning.search import BUDGET, STEPS, TIMED_STEPS, Search
from comfyui_quench.tuning.settings import INPUT, VALUES, W4A4, Setting, space_for
from comfyui_quench.tuning.trials import MAX_ERRORS, prediction_error

GB = 10**9
SIZES = dict(zip(TYPES, (12 * GB, 10 * GB, 9 * GB, 7 * GB, 12 * GB), strict=True))
FLOAT = Model(24 * GB, SIZES, known_blocks=True)
HOST_INT8 = Model(12 * GB, SIZES, bits=8, packed=True, adopted=True, known_blocks=True)
LARGE = Machine("a card", "cuda", 40 * GB, no_fp8=None, no_four_bits=None)
ERRORS = {"kept": 0.0, "int8": 0.008, "float8_e4m3fn": 0.03, "w6a8": 0.02, "uint5": 0.04, "w4a8": 0.06, W4A4: 0.1}


class MadeUp:
    """Each setting multiplies the time by a factor of its own, and adds its error."""

    def __init__(self, seed=0, noise=0.0, failing=lambda setting: False, **factors):
        self.rng, self.noise, self.failing = random.Random(seed), noise, failing
        draw = self.rng.uniform
        self.factors = {
            "int8": draw(0.5, 1.2),
            "float8_e4m3fn": draw(0.6, 1.2),
            W4A4: draw(0.35, 1.0),
            "kept": draw(0.7, 1.1),
        }
        self.factors |= {"compile": draw(0.7, 1.05), "attention": draw(0.8, 1.05)} | factors
        self.step_seconds, self.other_seconds, self.held = 0.0, 0.0, []

    def time(self, setting):
        weights = self.factors.get(setting.weights, 1.1 * self.factors["int8"])
        time = {"kept": 1.0, "off": 1.1, "auto": weights}[setting.matmul]
        time *= self.factors["compile"] if "blocks" in setting.compile else 1
        return time * (self.factors["attention"] if setting.attention == "auto" else 1)

    def error(self, setting):
        return math.hypot(
            ERRORS[setting.weights], 0.008 * (setting.matmul == "auto"), 0.005 * (setting.attention == "auto")
        )

    def first_turn(self, trial, max_error, max_seconds):
        if self.failing(trial.setting):
            trial.reason = "it failed"
            return
        trial.error, trial.weight_bytes = self.error(trial.setting), SIZES.get(trial.setting.weights, 24 * GB)
        self.turn(trial)

    def turn(self, trial):
        trial.seconds += [self.time(trial.setting) * (1 + self.rng.gauss(0, self.noise)) for _ in range(TIMED_STEPS)]
        self.step_seconds += STEPS * self.time(trial.setting)
        self.held += [trial.setting.storage] * (trial.setting.storage != INPUT.storage)


def search(runner, goal="balanced", machine=LARGE, model=FLOAT, max_error=None):
    found = Search(space_for(goal, machine, model), runner, max_error or MAX_ERRORS[goal], goal == "smallest")
    return found.run(), found.trials


@pytest.mark.parametrize("model", [FLOAT, HOST_INT8], ids=["float", "int8"])
@pytest.mark.parametrize("goal", GOALS)
def test_it_finds_what_an_exhaustive_search_does_within_its_budget(goal, model):
    ratios = []
    for seed in range(100):
        chosen, _ = search(runner := MadeUp(seed, noise=0.005), goal, model=model)
        storages = space_for(goal, LARGE, model).storages
        every = itertools.product(storages, ("off", "blocks"), VALUES["attention"])
        allowed = [each for one, *rest in every if runner.error(each := Setting(*one, *rest)) <= MAX_ERRORS[goal]]
        assert runner.error(chosen.setting) <= MAX_ERRORS[goal] and runner.time(chosen.setting) <= 1
        assert runner.step_seconds <= BUDGET * 1.01
        made = [storage for storage, _ in itertools.groupby(runner.held)]
        assert len(made) <= len(set(made)) + 1, "weights are made once, and only the winner's again"
        ratios.append(runner.time(chosen.setting) / min(map(runner.time, allowed)))
    assert max(ratios) < 1.05, sorted(ratios)[-8:]


@pytest.mark.parametrize("noise", [0.0, 0.05])
def test_the_input_is_returned_unless_it_is_beaten_beyond_the_noise(noise):
    equal = dict.fromkeys(("int8", "float8_e4m3fn", "compile", "attention"), 1.0)
    chosen = [search(MadeUp(seed, noise, **equal))[0].setting for seed in range(100)]
    assert chosen.count(INPUT) >= (80 if noise else 100)


def test_what_is_rougher_than_a_failure_is_not_tried():
    chosen, trials = search(MadeUp(int8=0.5, compile=0.8, attention=0.9), "fastest", max_error=0.009)
    assert trials[Setting("int8", "auto", "blocks")].reason == "its error is over max_error"
    assert {setting.weights for setting in trials} == {"kept", "int8"}
    assert chosen.setting == Setting(compile="blocks", attention="auto")


def test_a_failure_is_a_row_and_the_search_goes_on():
    chosen, trials = search(MadeUp(failing=lambda setting: setting.compile != "off", int8=0.5, attention=1.0))
    assert chosen.setting == Setting("int8", "auto") and trials[Setting("int8", "auto", "blocks")].reason


def test_slow_quantizing_ends_the_search_and_says_so():
    (runner := MadeUp(int8=0.5)).other_seconds = 50.0
    chosen, trials = search(runner)
    assert chosen.setting.weights == "int8" and "used up" in list(trials.values())[-1].reason


def test_the_space_follows_the_card_the_model_and_earlier_nodes():
    small = space_for("balanced", Machine("a card", "cuda", 8 * GB, no_compiler="no Triton"), FLOAT)
    assert small.storages["int8", "auto"] == "blocks" and small.storages["w4a8", "auto"] == "off"
    assert {("compile", "graphs"), ("offload", "off")} <= set(small.changes) and small.first.compile == "off"
    assert [(W4A4, "auto") in space_for(goal, LARGE, FLOAT).storages for goal in GOALS] == [False, True, False, False]
    assert "float weights" in str(space_for("fastest", LARGE, HOST_INT8).left_out)
    settled = space_for("fastest", LARGE, Model(GB, SIZES, settled=frozenset({"weights", "compile"})))
    assert (settled.first, list(settled.storages), settled.changes) == (
        INPUT,
        [INPUT.storage],
        (("attention", "auto"),),
    )


def test_the_error_is_that_of_the_worst_stream():
    expected = [[torch.ones(1000), torch.full((4,), 1e-3)] for _ in range(4)]
    found = [[video * 1.01, audio * 1.2] for video, audio in expected]
    assert prediction_error(found, expected) == pytest.approx(0.2, rel=1e-4)
    assert prediction_error(found[:1], expected) == pytest.approx(0.1, rel=1e-4)
    found[2][1][0] = torch.nan
    assert math.isnan(prediction_error(found, expected))


def test_a_pin_is_read_as_users_paste_it():
    for values in itertools.product(*VALUES.values()):
        if (setting := Setting(*values)).weights == "kept" or setting.matmul != "kept":
            assert Setting.parse(str(setting)) == setting
    expected = Setting(W4A4, "auto", "blocks+graphs")
    for text in (
        "Pin: weights=W4A4_SVD compile=blocks+graphs",
        "Pinned: weights=W4A4_SVD compile=blocks+graphs",
        '\ufeff"WEIGHTS = w4a4_svd,\r\ncompile: blocks+graphs"',
    ):
        assert Setting.parse(text) == expected
    for text, message in (("weights=int3", "weights cannot be 'int3'"), ("fast", "cannot read 'fast'")):
        with pytest.raises(QuenchError, match=f"pin: {message}"):
            Setting.parse(text)
