"""The interpreter of a package's guards, against torch's own evaluation."""

import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from comfyui_quench.compile.packages.guards import Guards


def test_it_agrees_with_torch():
    shapes = ShapeEnv(duck_shape=False)
    fakes = [FakeTensorMode(shape_env=shapes).from_tensor(t) for t in (torch.empty(12, 6), torch.empty(5))]
    (rows, columns), (length,) = (fake.shape for fake in fakes)
    assert rows % 4 == 0 and rows // columns >= 2 and torch.sym_max(length, columns) ** 2 - rows < 40
    assert torch.sym_int(rows / length) != 3 and (length < 6) | (columns == 2) and not -rows > -8
    text = shapes.produce_guards_expression(fakes, ignore_static=False)
    guards, verdicts = Guards(text), []
    for rows, columns, length, turned in itertools.product(range(4, 21, 2), range(1, 9), range(1, 9), (False, True)):
        inputs = [torch.empty(columns, rows).T if turned else torch.empty(rows, columns), torch.empty(length)]
        verdicts.append(shapes.evaluate_guards_expression(text, inputs))
        assert guards.hold(inputs) == verdicts[-1]
    assert 20 < sum(verdicts) < len(verdicts) / 2
    assert guards.hold([torch.empty(12, 6), torch.empty(9)[4:]])
    assert not guards.hold([torch.empty(12, 6)]) and not guards.hold([torch.empty(12), torch.empty(5)])


@pytest.mark.parametrize("text", ["print(1)", "L['t0'].dtype", "L['t0'].zero_()", "[n for n in L]", "1 +", "'a'"])
def test_anything_but_arithmetic_on_sizes_is_refused(text):
    with pytest.raises(NotImplementedError, match="its guards cannot be read"):
        Guards(text)
