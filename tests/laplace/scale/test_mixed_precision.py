"""bfloat16 is emulated here, where the device lacks it."""

import pytest
import torch

from linlap.autodiff import dispatch, forward
from linlap.laplace.ggn.operator import GGNOperator

import dense
import trained


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_rows_are_rounded_only_where_the_device_and_the_user_allow(has_bfloat16, monkeypatch):
    monkeypatch.setattr(dispatch, "has_bfloat16", lambda device: has_bfloat16)
    monkeypatch.setattr(forward, "_HEAVY_FLOPS", 0)
    used, blocks = [], GGNOperator.blocks
    monkeypatch.setattr(
        GGNOperator,
        "blocks",
        lambda self, *a: used.append(self.row_dtype) or blocks(self, *a),
    )
    model, train, (x, _) = trained.blobs()
    default = trained.fit_fixed(model, train, solver="dual")
    assert set(used) == {torch.bfloat16 if has_bfloat16 else torch.float32}
    used.clear()
    single = trained.fit_fixed(model, train, solver="dual", mixed_precision=False)
    assert set(used) == {torch.float32}
    assert default.weight_samples["0.weight"].dtype == torch.float32
    assert dense.relative_error(default.predict(x).deviations, single.predict(x).deviations) < 0.05
