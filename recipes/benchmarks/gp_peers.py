"""GPyTorch's solvers, as the Gaussian process benchmarks beside this file use them."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress

import gpytorch
import torch
from linear_operator import to_linear_operator
from linear_operator.utils import linear_cg
from torch import Tensor

from linlap.kernels import Matern32


class OutOfTime(Exception):
    pass


def their_kernel(kernel: Matern32, dimension: int) -> gpytorch.kernels.Kernel:
    theirs = gpytorch.kernels.ScaleKernel(
        gpytorch.kernels.MaternKernel(1.5, ard_num_dims=dimension)
    )
    theirs.base_kernel.lengthscale = torch.tensor(kernel.lengthscale)
    theirs.outputscale = kernel.signal_std**2
    return theirs.requires_grad_(False)


def conjugate_gradients(
    kernel: Matern32, x: Tensor, targets: Tensor, noise: float, go_on: Callable[[Tensor], bool]
) -> Tensor:
    """Solve for (k, n) targets at GPyTorch's tolerance for predictions, while `go_on(weights)`.

    It gets the whole matrix in memory and a pivoted Cholesky preconditioner of rank 100 (its
    default is 15), which is as fast as it can be made.
    """
    theirs, matrix = their_kernel(kernel, x.shape[1]), x.new_empty(len(x), len(x))
    for rows, some in zip(matrix.split(128), x.split(128), strict=True):
        rows.copy_(theirs(some, x).to_dense())
    system = to_linear_operator(matrix).add_jitter(noise)
    with gpytorch.settings.max_preconditioner_size(100):
        precondition = system._preconditioner()[0]
    latest = torch.zeros_like(targets)

    def product(vectors: Tensor) -> Tensor:
        # linear_cg has no callback, so read its iterate from its frame.
        state = inspect.currentframe().f_back.f_locals
        if "result" in state:
            latest.copy_((state["result"] * state["rhs_norm"]).T)
            if not go_on(latest):
                raise OutOfTime
        return system._matmul(vectors)

    with suppress(OutOfTime), warnings.catch_warnings(action="ignore"):
        tolerance = gpytorch.settings.eval_cg_tolerance.value()
        return linear_cg(
            product, targets.T.contiguous(), 0, tolerance, preconditioner=precondition
        ).T
    return latest


class SVGP(gpytorch.models.ApproximateGP):
    """Fixed hyper-parameters, natural gradients for the distribution and Adam for the points."""

    def __init__(self, kernel: Matern32, inducing: Tensor) -> None:
        belief = gpytorch.variational.NaturalVariationalDistribution(len(inducing))
        super().__init__(gpytorch.variational.VariationalStrategy(self, inducing.clone(), belief))
        self.kernel = their_kernel(kernel, inducing.shape[1])

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    def steps(self, x: Tensor, y: Tensor, noise: float) -> Iterator[None]:
        positive = gpytorch.constraints.Positive()
        likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=positive)
        likelihood.noise = noise
        bound = gpytorch.mlls.VariationalELBO(likelihood.requires_grad_(False), self, len(x))
        natural = gpytorch.optim.NGD(self.variational_parameters(), len(x))
        adam = torch.optim.Adam([self.variational_strategy.inducing_points], 0.01)
        for step in range(10**9):
            # A running mean of the batches at first, and then one that forgets.
            natural.param_groups[0]["lr"] = max(1 / (step + 1), 0.05)
            batch = torch.randperm(len(x))[:2048]
            with torch.enable_grad():
                self.train().zero_grad()
                (-bound(self(x[batch]), y[batch])).backward()
            natural.step()
            adam.step()
            yield
