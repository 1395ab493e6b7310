"""The dual solver's row thinning at its weakest: many classes, confident outputs, few examples."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from linlap.laplace.ggn import operator

import dense
import trained


@pytest.mark.parametrize(("examples", "precision"), [(60, 0.05), (60, 5.0), (400, 0.5)])
def test_thinned_rows_give_the_dense_variances(examples, precision, monkeypatch):
    classes, kept = 60, []
    y = torch.arange(examples + 40) % classes
    x = torch.randn(classes, 12)[y] + 0.3 * torch.randn(len(y), 12)
    train = x[:examples], y[:examples]
    model = trained.train(nn.Linear(12, classes), *train, lambda *a: 30 * F.cross_entropy(*a), 250)
    assert model(train[0]).softmax(1).amax(1).median() > 0.95

    row_ids = operator.GGNOperator.row_ids
    monkeypatch.setattr(
        operator.GGNOperator, "row_ids", lambda *a: kept.append(row_ids(*a)) or kept[-1]
    )
    options = {"solver": "dual", "prior_precision": precision, "n_samples": 256}
    posterior = trained.fit_fixed(model, train, **options)
    assert len(kept[-1]) < 0.4 * examples * (classes - 1)

    logits, matrix = dense.batched_jacobian(model, list(posterior.prior_std), x)
    curvature = dense.softmax_curvature(logits[:examples], matrix[:examples])
    covariance, deviations = dense.covariance(curvature, precision), posterior.predict(x).deviations
    expected = dense.variance(matrix[-40:], covariance)
    assert dense.median_error(deviations[:, -40:].square().mean(0), expected) < 0.12
    # The data holds the margin between the two likeliest classes most, so the solve's error is
    # largest there, with or without thinning.
    top, rows = logits.topk(2).indices, torch.arange(len(x))
    expected = dense.variance(matrix[rows, top[:, 0]] - matrix[rows, top[:, 1]], covariance)
    found = (deviations[:, rows, top[:, 0]] - deviations[:, rows, top[:, 1]]).square().mean(0)
    assert dense.median_error(found, expected) < 0.12
