"""A Gaussian process as a scikit-learn regressor."""

from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from linlap.arrays import as_tensor, is_frame, is_table
from linlap.gp.fitting import fit
from linlap.gp.inputs import as_points, names_of
from linlap.gp.posterior import with_columns
from linlap.kernels import Matern52


class GPRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """A scikit-learn regressor that calls `gp.fit` around the average of the targets.

    The arguments are those of `gp.fit`, in the data's own units. The default kernel is a Matern 5/2
    that is learnt. After `fit`, the attribute `posterior_` holds the `gp.Posterior`.

    >>> regressor = linlap.gp.GPRegressor(linlap.kernels.RBF(1.0, 1.0), noise_std=0.01)
    >>> regressor.fit([[0.0], [1.0]], [3.0, 5.0]).predict([[0.5]]).round(2)
    array([4.])
    """

    def __init__(
        self,
        kernel: Any = None,
        *,
        noise_std: float | None = None,
        n_samples: int = 64,
        solver: str = "auto",
        max_minutes: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.noise_std = noise_std
        self.n_samples = n_samples
        self.solver = solver
        self.max_minutes = max_minutes
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> "GPRegressor":
        """Fit to the rows of X and their targets, and return this estimator."""
        self._columns, y_columns = names_of(X), names_of(y)
        X, y = validate_data(
            self, _on_host(X), _on_host(y), multi_output=True, y_numeric=True, dtype=np.float64
        )
        posterior = fit(
            Matern52() if self.kernel is None else self.kernel,
            X,
            y,
            noise_std=self.noise_std,
            prior_mean="average",
            n_samples=self.n_samples,
            solver=self.solver,
            max_minutes=self.max_minutes,
            seed=check_random_state(self.random_state).randint(2**31 - 1),
            distributed=False,
            progress=False,
        )
        self.posterior_ = with_columns(posterior, self._columns, y_columns)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the mean, and with `return_std` the standard deviation, noise included."""
        check_is_fitted(self)
        if is_frame(X) and self._columns:
            X = as_points(X, columns=self._columns).double()  # scikit-learn refuses another order
        else:
            X = validate_data(self, _on_host(X), reset=False, dtype=np.float64)
        if not return_std:
            return self.posterior_.mean(X).detach().numpy()
        prediction = self.posterior_.predict(X)
        return prediction.mean.detach().numpy(), prediction.total_variance.detach().sqrt().numpy()


def _on_host(values: Any) -> Any:
    """scikit-learn would drop a mask, and read dates as their ticks."""
    if is_table(values):
        as_tensor(values)  # only to check it, since scikit-learn keeps the columns' names
    is_array = isinstance(values, np.ndarray) and (np.ma.isMA(values) or values.dtype.kind in "Mm")
    if is_array or isinstance(values, torch.Tensor):
        return as_tensor(values).detach().cpu().numpy()
    return values
