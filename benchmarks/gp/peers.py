"""GPyTorch's solvers, as the Gaussian process benchmarks use them."""

import inspect
import time
from collections.abc import Callable
from contextlib import suppress

import gpytorch
import torch
from linear_operator import to_linear_operator
from linear_operator.utils import linear_cg
from torch import Tensor

from linlap.kernels import Matern32


class OutOfTime(Exception):
    pass


def clock() -> float:
    """Return the time, once any GPU has done the work that it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def their_kernel(kernel: Matern32, x: Tensor) -> gpytorch.kernels.Kernel:
    matern = gpytorch.kernels.MaternKernel(1.5, ard_num_dims=x.shape[1])
    theirs = gpytorch.kernels.ScaleKernel(matern).to(x)
    theirs.base_kernel.lengthscale = x.new_tensor(kernel.lengthscale)
    theirs.outputscale = x.new_tensor(kernel.signal_std**2)
    return theirs.requires_grad_(False)


def conjugate_gradients(
    kernel: Matern32, x: Tensor, targets: Tensor, noise: float, go_on: Callable[[Tensor], bool]
) -> tuple[Tensor, bool]:
    """Solve for (k, n) targets while `go_on(weights)`, and say whether the tolerance was met.

    It gets float64, the whole matrix in memory, a pivoted Cholesky preconditioner of rank 100
    (the default is 15), its own tolerance for predictions, and as many steps as it needs.
    """
    x, targets = x.double(), targets.double()
    theirs, matrix = their_kernel(kernel, x), x.new_empty(len(x), len(x))
    height = 2048 if x.is_cuda else 128
    for rows, some in zip(matrix.split(height), x.split(height), strict=True):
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

    with suppress(OutOfTime):
        tolerance = gpytorch.settings.eval_cg_tolerance.value()
        options = {"tolerance": tolerance, "max_iter": 10**9, "preconditioner": precondition}
        return linear_cg(product, targets.T.contiguous(), **options).T, True
    return latest, False


class SVGP(gpytorch.models.ApproximateGP):
    """Fixed hyper-parameters, natural gradients for the distribution and Adam for the points.

    It works in float64, since in float32 its jitter would exceed some of the noise levels.
    """

    def __init__(self, kernel: Matern32, x: Tensor, inducing: int) -> None:
        points = x[torch.randperm(len(x))[:inducing]].double()
        belief = gpytorch.variational.NaturalVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, belief))
        self.kernel = their_kernel(kernel, points)
        self.to(points)

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    def fit(self, x: Tensor, y: Tensor, noise: float, seconds: float) -> "SVGP":
        """Train for this long, with both step sizes falling to zero at the end."""
        end, self.steps = clock() + seconds, 0
        x, y = x.double(), y.double()
        positive = gpytorch.constraints.Positive()
        likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=positive).to(x)
        likelihood.noise = x.new_tensor(noise)
        bound = gpytorch.mlls.VariationalELBO(likelihood.requires_grad_(False), self, len(x))
        natural = gpytorch.optim.NGD(self.variational_parameters(), len(x))
        adam = torch.optim.Adam([self.variational_strategy.inducing_points])
        while (left := (end - clock()) / seconds) > 0 or not self.steps:
            self.steps += 1
            # At first, a running mean of the batches.
            natural.param_groups[0]["lr"] = max(1 / self.steps, 0.1 * left)
            adam.param_groups[0]["lr"] = 0.02 * max(left, 0)
            batch = torch.randint(len(x), (4096 if x.is_cuda else 2048,), device=x.device)
            with torch.enable_grad():
                self.train().zero_grad()
                (-bound(self(x[batch]), y[batch])).backward()
            natural.step()
            adam.step()
        return self.eval()

    @torch.no_grad()
    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        parts = [self(part) for part in x.double().split(2048)]
        return torch.cat([p.mean for p in parts]), torch.cat([p.variance for p in parts])


def scores(mean: Tensor, total_variance: Tensor, y: Tensor) -> str:
    """Return the RMSE, the NLL and the coverage of the 90% intervals."""
    belief = torch.distributions.Normal(mean.double(), total_variance.double().sqrt(), False)
    covered = ((belief.cdf(y) - 0.5).abs() < 0.45).double().mean()
    rmse, nll = (mean - y).square().mean().sqrt(), -belief.log_prob(y).mean()
    return f"RMSE {rmse:.4f}  NLL {nll:6.3f}  coverage {covered:.3f}"
