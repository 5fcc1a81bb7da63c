"""Full-size models that do not fit a 12 GB null card, from RAM that is not pinned."""

import functools

import pytest

from support.null_card import device, models, on_null_card

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("family", ["flux", "wan"])]


@functools.cache
@on_null_card(gb=12)
def runs(family):
    source = models.load(family)
    model = models.optimized(source, "closest")
    with device.busy():
        found = {"stock": models.observe(source), "plain": models.observe(model)}
        return found | {"lora": models.observe(models.with_lora(model))}


@pytest.mark.parametrize("case", ["plain", "lora"])
def test_int8_is_streamed_without_a_wait(family, case):
    run, stock = runs(family)[case], runs(family)["stock"]
    choices = {name: choice["value"] for name, choice in run.report["optimize"]["choices"].items()}
    assert (choices["weights"], choices["offload"]) == ("int8", "blocks")
    assert run.report["blocks_eager"] == run.report["recompiles"] == [] and run.steady.captures == 0
    assert run.steady.waits <= stock.steady.waits
    assert run.report["bytes"] - (12 << 30) < run.steady.uploaded_bytes < 0.45 * stock.steady.uploaded_bytes
    assert run.steady.uploaded_bytes == run.steps[-2].uploaded_bytes
