"""laplace-torch's methods and a deep ensemble, each as a function from images to a `Prediction`.

laplace-torch's own linearised samples share one noise draw across a batch, which no joint score can
use. So its weight samples are pushed through the linearised network here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from laplace import ELLA, Laplace
from laplace.curvature import CurvlinopsGGN
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from linlap import Prediction
from linlap.autodiff.jacobian import Jacobian
from linlap.likelihoods import Categorical
from linlap.network.network import Network

Data = tuple[Tensor, Tensor]
Predictor = Callable[[Tensor], Prediction]


class Members(Prediction):
    """The members of an ensemble are its only draws."""

    def basis(self) -> Tensor:
        return self.samples

    def table(self) -> Tensor:
        return torch.eye(len(self.deviations))


@torch.no_grad()
def _logits(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in images.split(64)])


def ensemble(members: Sequence[nn.Module]) -> Predictor:
    def predict(images: Tensor) -> Prediction:
        logits = torch.stack([_logits(member, images) for member in members])
        return Members(logits[0], logits - logits[0], Categorical(-1))

    return predict


def _loader(data: Data, limit: int | None = None, batch_size: int = 64) -> DataLoader:
    return DataLoader(TensorDataset(*(part[:limit] for part in data)), batch_size)


def last_layer(model: nn.Module, train: Data) -> Predictor:
    """The default: K-FAC on the last layer, tuned by the marginal likelihood. 256 samples."""
    peer = Laplace(model, "classification")
    peer.fit(_loader(train, batch_size=256))
    peer.optimize_prior_precision("glm", method="marglik", prior_structure="scalar")
    print(f"prior precision {float(peer.prior_precision):.3g}")
    weight, bias = (peer.sample(256) - peer.mean).split(
        [model.fc.weight.numel(), len(model.fc.bias)], dim=1
    )
    weight = weight.view(-1, *model.fc.weight.shape)

    @torch.no_grad()
    def predict(images: Tensor) -> Prediction:
        parts = [peer.model.forward_with_features(batch) for batch in images.split(64)]
        logits, features = map(torch.cat, zip(*parts, strict=True))
        return Prediction(logits, features @ weight.mT + bias[:, None], Categorical(-1))

    return predict


def _freeze_norms(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.requires_grad_(False)


def _linearised(model: nn.Module, offsets: Tensor, example: Tensor) -> Predictor:
    network = Network(model)
    network.select(None, example)
    jacobian = Jacobian(network, example)
    return lambda x: Prediction(_logits(model, x), jacobian.jvp(x, offsets), Categorical(-1))


def kfac(model: nn.Module, train: Data, images: int) -> Predictor:
    """K-FAC on all weights, tuned by the marginal likelihood. 32 samples.

    Its factors are averages, so a subset estimates them, and the temperature scales them up to the
    whole set. Labels are sampled: the exact factors take a backward pass for each class.
    """
    _freeze_norms(model)
    share = min(1.0, images / len(train[0]))
    options = {"temperature": share, "backend_kwargs": {"stochastic": True}}
    peer = Laplace(model, "classification", "all", "kron", **options)
    peer.fit(_loader(train, images))
    peer.optimize_prior_precision("glm", method="marglik", prior_structure="scalar")
    print(f"prior precision {float(peer.prior_precision):.3g}")
    return _linearised(model, (peer.sample(32) - peer.mean).detach(), train[0][:4])


class _OneOutput(CurvlinopsGGN):
    """ELLA keeps one random row of each basis image's Jacobian. This computes only that row."""

    def jacobians(self, x: Tensor, enable_backprop: bool = False) -> tuple[Tensor, Tensor]:
        classes = len(self.model.fc.bias)
        picked = [self.model(image[None])[0, torch.randint(classes, ())] for image in x]
        rows = [torch.autograd.grad(logit, self.params) for logit in picked]
        flat = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
        return flat[:, None], torch.stack(picked).detach()[:, None]


def ella(model: nn.Module, train: Data, held_out: Data, images: int) -> Predictor:
    """ELLA with 20 directions, tuned by its grid search on held-out images. Its exact covariance.

    It sees only some of the training images, as its authors' early stopping has it.
    """
    _freeze_norms(model)
    peer = ELLA(model, "classification", min(1000, images, len(train[0])), 20, backend=_OneOutput)
    peer.fit(_loader(train, images))
    # The search would compute the same features again for each of its candidates.
    compute, known = peer._features, {}

    def remembered(x: Tensor) -> Any:
        key = x.sum().item()
        if key not in known:
            known[key] = tuple(part.detach() for part in compute(x))
        return known[key]

    peer._features = remembered
    peer.optimize_prior_precision(val_loader=_loader(held_out, 500))
    print(f"prior precision {float(peer.prior_precision):.3g}")
    peer.predictive_moments(train[0][:1])  # brings its factor up to date
    root = torch.linalg.solve_triangular(peer.chol_precision, peer.dual_directions.T, upper=False)
    return _linearised(model, math.sqrt(len(root)) * root.detach(), train[0][:4])
