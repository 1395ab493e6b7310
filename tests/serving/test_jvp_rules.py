"""The rules for tangents, against autograd's Jacobian in float64."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from linlap.export.tracing import Traced


class Pointwise(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 4)

    def forward(self, x):
        h = self.first(x)
        p = h.abs() + 0.5
        unary = [F.relu, F.leaky_relu, F.elu, F.hardtanh, F.gelu, F.sigmoid, F.tanh, torch.neg]
        unary += [torch.exp, torch.expm1, torch.sin, torch.cos, torch.atan, torch.erf]
        parts = [function(h) for function in unary]
        parts += [p.log(), p.log1p(), p.sqrt(), p.rsqrt(), p.reciprocal(), p**h, p**1.5, h / p]
        parts += [
            F.gelu(h, approximate="tanh"),
            h.clamp(-0.1, 0.3),
            h.maximum(1 - p),
            h.minimum(-h),
        ]
        parts += [torch.where(h > 0, h, 2.0), torch.sub(h, p, alpha=3), h * h.detach()]
        return torch.cat([*parts, h.softmax(1), h.log_softmax(-1), x], dim=1)


class Rearranging(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mix = nn.Linear(3, 6), nn.Parameter(torch.randn(6, 6))

    def forward(self, x):
        h = torch.addmm(self.mix[0], self.first(x), self.mix, beta=2, alpha=0.5)
        h = (h @ self.mix).view(-1, 2, 3)
        changed = h.clone()
        changed[:, 0] += h[:, 1]
        changed[..., 1:] = h[..., :1]
        parts = [changed, h @ h.mT, h.flip(1), h.cumsum(-1), h.repeat(1, 2, 1), h.unfold(2, 2, 1)]
        parts += [h[:, [1, 0], [2, 2]], h.gather(2, h.argsort(2)), h.roll(1, 2), h.split(2, 2)[1]]
        parts += [h.sum((1, 2)), h.mean(-1), h.var(2), h.norm(dim=1), h.amax(2), h.max(1)[0]]
        parts += [F.pad(h, (1, 0), value=3.0), h[:, :1].squeeze(1), h.topk(2)[0], h.sort(1)[0]]
        return torch.cat([part.reshape(x.shape[0], -1) for part in parts], dim=1)


def images():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, groups=2, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 6, 2, 2, groups=2),
        nn.GroupNorm(2, 6),
        nn.AvgPool2d(2),
        nn.InstanceNorm2d(6, affine=True),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.LayerNorm(4),
        nn.AdaptiveAvgPool2d(1),
    )


@pytest.mark.parametrize(
    ("build", "shape"), [(Pointwise, (3,)), (Rearranging, (3,)), (images, (2, 4, 4))]
)
def test_products_equal_autograds(build, shape):
    model, x = build().double(), torch.randn(5, *shape).double()
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.5)
    model(x)
    model.eval()
    weights = dict(model.named_parameters())
    vectors = {name: torch.randn(3, *w.shape).double() for name, w in weights.items()}
    biases = {name: v[:2] for name, v in vectors.items() if "bias" in name}
    traced = Traced(model, lambda model, inputs: model(*inputs), [x[:3]], [vectors, biases])
    for batch in (x[:1], x):
        outputs, products = traced([batch], x.new_zeros(()))
        torch.testing.assert_close(outputs, model(batch))
        cotangent = torch.randn_like(outputs)
        gradients = torch.autograd.grad(model(batch), list(weights.values()), cotangent)
        gradient = dict(zip(weights, gradients, strict=True))
        for group, product in zip((vectors, biases), products, strict=True):
            expected = sum((v * gradient[name]).flatten(1).sum(1) for name, v in group.items())
            torch.testing.assert_close((product * cotangent).flatten(1).sum(1), expected)


class ForwardMode(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))

    def forward(self, x):
        def outputs(weights):
            return torch.func.functional_call(self.model, weights, x)

        weights = dict(self.model.named_parameters())
        return torch.func.jvp(outputs, (weights,), (weights,))[1]


def test_torch_still_cannot_export_its_own_forward_mode():
    """Once this fails, torch may be able to take the place of export/jvp_rules.py."""
    module, x = ForwardMode(), torch.randn(5, 1, 4, 4)
    assert module(x).shape == (5, 3)
    with pytest.raises(RuntimeError, match=r"Constraints violated|symbolic sizes"):
        torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
