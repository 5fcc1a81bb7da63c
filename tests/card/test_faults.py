"""A sticky CUDA error, on the null card."""

import asyncio
import io
import logging
import re
from unittest.mock import Mock

import pytest

from support.null_card import device, on_null_card


@pytest.mark.slow
@on_null_card()
def test_it_says_to_restart_at_once_and_for_every_later_prompt():
    import execution

    import nodes
    from comfyui_quench import QuenchError
    from comfyui_quench.nodes import QuenchCompile, QuenchOptimize, QuenchQuantize
    from support.null_card import models

    def refusal(node):
        nodes.NODE_CLASS_MAPPINGS["Ours"] = node
        prompt = {"1": {"class_type": "Ours", "inputs": {"model": ["0", 0]}}, "0": {"class_type": "UNETLoader"}}
        _, errors, _ = asyncio.run(execution.validate_inputs("", prompt, "1", {"0": (True, [], "0")}))
        return " ".join(error["details"] for error in errors)

    model, said = QuenchQuantize.execute(models.load("flux", 1), weights_dtype="int8").result[0], "Restart ComfyUI"
    models.sample(model, 1, latent=(16, 64, 64))
    with pytest.raises(RuntimeError, match="in a worker"):
        models.run_sampler(model, 1, Mock(side_effect=RuntimeError("illegal memory access in a worker")))
    assert said not in refusal(QuenchOptimize)
    logging.getLogger().addHandler(logging.StreamHandler(log := io.StringIO()))
    with device.failing("flash", sticky=True), pytest.raises(RuntimeError) as raised:
        models.sample(model, 2, latent=(16, 64, 64))  # the server's clean-up after the node fails as well
    assert isinstance(raised.value.__context__, QuenchError) and re.search(f"{said}.*illegal memory", log.getvalue())
    assert said in refusal(QuenchOptimize) and said in refusal(QuenchCompile)
