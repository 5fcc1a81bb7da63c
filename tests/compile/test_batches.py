"""Whether samples can take turns is found by running a batch both ways."""

import pytest
import torch

from comfyui_quench.compile.batches import Batch


@pytest.mark.parametrize(
    ("block", "apart"),
    [
        (lambda x, table, count: x.add_(table).softmax(1), True),
        (lambda x, table, count: x - x.mean(0), False),
        (lambda x, table, count: x * torch.arange(len(x)).view(-1, 1, 1), False),
        (lambda x, table, count: x.view(count, 5, 4), False),
        (lambda x, table, count: (x, table), False),
    ],
)
def test_only_a_block_that_treats_each_sample_alone_comes_apart(block, apart):
    x = torch.randn(2, 5, 4)
    batch, before = Batch.of((x,), {"table": torch.randn(5, 4), "count": 2}, ()), x.clone()
    assert batch.comes_apart(lambda args, kwargs: block(*args, **kwargs)) == apart and torch.equal(x, before)


def test_an_argument_may_hold_the_batch_twice_only_if_its_record_says_so():
    arguments = {"x": torch.zeros(2, 3, 1), "times": torch.tensor([[1.0], [2.0], [10.0], [20.0]])}
    assert Batch.of((), arguments, ()) is None
    out = Batch.of((), arguments, ("times",)).per_sample(lambda _, given: given["x"] + given["times"].sum())
    assert out[:, 0, 0].tolist() == [11, 22]
