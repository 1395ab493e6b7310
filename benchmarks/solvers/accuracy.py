"""The stochastic solvers, at their defaults, against the dense float64 posterior.

    python -m benchmarks.solvers.accuracy

The network, the data and the dense answers are those of tests/laplace/accuracy/test_accuracy.py.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import dense
import trained

model, train, (x_test, _) = trained.digits()
bias = model[-1].bias.detach()
for solver, prior in (("dual", "g"), ("dual", "isotropic"), ("sgd", "g"), ("exact", "g")):
    posterior = trained.fit(model, train, solver=solver, prior=prior, n_samples=256)
    names, found = list(posterior.prior_std), posterior.prior_precision
    logits, matrix = dense.batched_jacobian(model, names, train[0])
    curvature, shape = (
        dense.softmax_curvature(logits, matrix),
        dense.prior_precision(posterior) / found,
    )
    alpha = dense.softmax_fixed_point(curvature, matrix, bias, train[1], shape, found)
    at_test = dense.batched_jacobian(model, names, x_test[:200])[1]
    expected = dense.variance(at_test, dense.covariance(curvature, alpha * shape))
    error = dense.median_error(posterior.predict(x_test[:200]).variance, expected)
    print(
        f"{solver}, {prior}: median variance error {error:.1%}, precision {found / alpha - 1:+.1%}"
    )
