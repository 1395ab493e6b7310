"""Dense float64 answers, from plain autograd and torch's own losses. Nothing here uses linlap."""

import copy
import math

import torch
from torch.nn import functional as F


def jacobian(model, names, inputs, call=lambda model, inputs: model(inputs)):
    """Return the outputs and J, shaped (*outputs.shape, weights), one backward pass an output."""
    model = copy.deepcopy(model).double().eval().requires_grad_(True)
    parameters = dict(model.named_parameters())
    weights = [parameters[name] for name in names]
    if isinstance(inputs, torch.Tensor) and inputs.is_floating_point():
        inputs = inputs.double()
    outputs = call(model, inputs)
    rows = [
        torch.autograd.grad(output, weights, retain_graph=True, materialize_grads=True)
        for output in outputs.flatten()
    ]
    matrix = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    return outputs.detach(), matrix.view(*outputs.shape, -1)


def batched_jacobian(model, names, inputs):
    """The same as `jacobian`, for many examples and a model that vmap can handle."""
    model = copy.deepcopy(model).double().eval().requires_grad_(False)
    weights = {name: dict(model.named_parameters())[name] for name in names}

    def one(weights, x):
        return torch.func.functional_call(model, weights, x[None])[0]

    inputs = inputs.double() if inputs.is_floating_point() else inputs
    outputs, parts = (
        model(inputs),
        torch.func.vmap(torch.func.jacrev(one), (None, 0))(weights, inputs),
    )
    return outputs, torch.cat([parts[name].reshape(*outputs.shape, -1) for name in names], dim=-1)


def softmax_curvature(logits, matrix):
    """Return J'BJ for logits (N, C) and J (N, C, P)."""
    p = logits.softmax(1)
    hessians = torch.diag_embed(p) - p[:, :, None] * p[:, None, :]
    return matrix.flatten(0, 1).T @ (hessians @ matrix).flatten(0, 1)


def curvature(outputs, matrix, loss):
    """Return J'BJ, with B the Hessian of `loss` in the outputs."""
    hessian = torch.autograd.functional.hessian(loss, outputs).reshape(outputs.numel(), -1)
    matrix = matrix.reshape(outputs.numel(), -1)
    return matrix.T @ hessian @ matrix


def covariance(curvature, precision):
    hessian = curvature + torch.diag(precision * torch.ones(len(curvature)))
    return torch.cholesky_inverse(torch.linalg.cholesky(hessian))


def effective_dimension(curvature, precision):
    return float((covariance(curvature, precision) * curvature).sum())


def variance(matrix, covariance):
    return ((matrix @ covariance) * matrix).sum(-1)


def softmax_mode(matrix, offset, labels, precision, start=None):
    """Minimise the cross-entropy of offset + J m, plus the prior, by damped Newton steps."""
    mode = torch.zeros(matrix.shape[-1]).double() if start is None else start

    def loss(m):
        return F.cross_entropy(offset + matrix @ m, labels, reduction="sum") + precision @ m**2 / 2

    decrements = [0.0, 1.0]
    for _ in range(200):
        gradient = torch.func.grad(loss)(mode)
        if decrements[-1] > decrements[-2] / 3:  # the Hessian is kept for as long as it serves
            hessian = softmax_curvature(offset + matrix @ mode, matrix) + torch.diag(precision)
            factor, decrements = torch.linalg.cholesky(hessian), [math.inf]
        step = torch.cholesky_solve(gradient[:, None], factor)[:, 0]
        decrements.append(float(step @ gradient))
        if decrements[-1] < 1e-10:
            return mode
        while loss(mode - step) > loss(mode):
            step = step / 2
        mode = mode - step
    raise AssertionError("the dense mode did not converge")


def softmax_fixed_point(curvature, matrix, offset, labels, shape, alpha):
    """Iterate MacKay's update for a precision alpha * shape."""
    mode = None
    for _ in range(100):
        mode = softmax_mode(matrix, offset, labels, alpha * shape, mode)
        previous = alpha
        alpha = effective_dimension(curvature, alpha * shape) / float(shape @ mode**2)
        if abs(alpha / previous - 1) < 1e-3:
            return alpha
    raise AssertionError("the dense fixed point did not converge")


def centred(model, x, y):
    """Return what J m is fitted to in a plain regression network: y less the outputs' mean."""
    return y.double() - model(x).detach().double().mean(0)


def regression_fixed_point(matrix, targets, owner, alpha, noise):
    """Iterate MacKay's updates for J (N, D, P), a precision by layer and a noise by output."""
    grams = torch.einsum("ndp,ndq->dpq", matrix, matrix)
    for _ in range(3000):
        before = torch.cat([alpha, noise])
        cov = covariance((grams / noise[:, None, None]).sum(0), alpha[owner])
        mode = cov @ torch.einsum("ndp,nd->p", matrix, targets / noise)
        shares = 1 - alpha[owner] * cov.diagonal()
        by_layer = F.one_hot(owner).double().T
        alpha = (by_layer @ shares) / (by_layer @ mode**2)
        freedom = len(targets) - (grams * cov).sum((1, 2)) / noise
        noise = (targets - matrix @ mode).square().sum(0) / freedom
        if torch.cat([alpha, noise]).allclose(before, atol=0):
            break
    return alpha, noise.sqrt()


def flat(parts):
    """Return `posterior.weight_samples` as (K, P)."""
    return torch.cat([part.flatten(1) for part in parts.values()], dim=1).double()


def prior_precision(posterior):
    return torch.cat([part.flatten() for part in posterior.prior_std.values()]).double() ** -2


def relative_error(found, expected):
    return float((found.double() - expected).norm() / expected.norm())


def median_error(found, expected):
    return float((found.double() / expected - 1).abs().median())
