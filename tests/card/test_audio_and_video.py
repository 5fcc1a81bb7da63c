"""H3 and LTX-2 at their real width, from ComfyUI's int8 files. These models fetch their own blocks ahead."""

import pytest

from support.null_card import models, on_null_card

# isort: split
from comfyui_quench.nodes import QuenchOffload, QuenchStepCache


@pytest.mark.slow
@pytest.mark.parametrize("family", ["h3", "ltx2"])
@on_null_card()
def test_blocks_compile_once_and_take_no_more_than_stock(family):
    source = models.load(family, depth=4, host_int8=True)
    stock, model = models.observe(source), models.optimized(source)
    first = models.observe(model)
    assert first.report["blocks_compiled"] == 4 and not first.report["blocks_eager"]
    assert first.steady.waits <= stock.steady.waits and first.steady.count() < stock.steady.count()
    assert first.steady.peak_bytes < 1.01 * stock.steady.peak_bytes
    smaller = (*models.FAMILIES[family].latent[:2], 12, 20)
    streamed = QuenchOffload.execute(model, resident_blocks=1).result[0]
    for other in (models.with_lora(model), streamed, QuenchStepCache.execute(model).result[0]):
        later = models.observe(other, latent=smaller, tokens=77)
        assert later.report["graphs_compiled"] == first.report["graphs_compiled"], later.report["recompiles"]
