import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal

from linlap import Prediction, imaging, models, tomography
from linlap.likelihoods import Gaussian
from linlap.tomography import Projector

FAN = {"source_to_centre": 30.0, "source_to_detector": 45.0}


@pytest.mark.parametrize("beam", [{}, FAN], ids=["parallel", "fan"])
def test_the_adjoint_and_the_gradient_are_the_transpose(beam):
    project = Projector(12, np.linspace(0, 170, 7), 20, **beam)
    x, y = torch.randn(3, 1, 12, 12).double().requires_grad_(), torch.randn(3, 1, 7, 20).double()
    forward = (project(x) * y).sum()
    assert float(forward.detach()) == pytest.approx(float((x.detach() * project.adjoint(y)).sum()))
    torch.testing.assert_close(torch.autograd.grad(forward, x)[0], project.adjoint(y))


@pytest.mark.parametrize("beam", [{}, FAN], ids=["parallel", "fan"])
def test_a_disc_projects_to_its_chords(beam):
    line = (torch.arange(96) - 47.5) * 0.25
    disc = ((line - 3) ** 2 + line[:, None] ** 2 < 36).float()
    project = Projector(96, [0, 90], 40, pixel_size=0.25, detector_spacing=0.8, **beam)
    places = (torch.arange(400) - 199.5) * 0.08  # ten rays across each detector
    # The disc is 3 along the detector at 0 degrees, and 3 nearer to the source at 90.
    distances = [places - 3, places]
    if beam:
        lengths = (places**2 + 45**2).sqrt()
        distances = [(30 * places - 3 * 45) / lengths, 27 * places / lengths]
    chords = 2 * (36 - torch.stack(distances) ** 2).clamp(min=0).sqrt().view(2, 40, 10).mean(2)
    assert (project(disc) - chords).norm() < 0.03 * chords.norm()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.rough_image(torch.ones(4, 8)), r"shape \(4, 8\).*gives \(3, 8\).*one angle"),
        (lambda p: p.rough_image(torch.ones(8, 3)), r"shape \(8, 3\).*Transpose"),
        (lambda p: p.rough_image(torch.full((3, 8), torch.nan)), "NaN"),
        (lambda p: p(torch.ones(5, 5)), r"\(6, 6\).*\(5, 5\)"),
        (lambda p: Projector(6, [], 8), "angles"),
        (lambda p: Projector(6, [0], 8, source_to_centre=20.0), "source_to_detector"),
        (lambda p: Projector(6, [0], 8, pixel_size=0), "must be positive"),
    ],
)
def test_a_wrong_geometry_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(Projector(6, [0, 60, 120], 8))


def test_the_image_prior_beats_least_squares_in_any_units():
    truth, project = 1e-3 * tomography.phantom(27), Projector(27, np.arange(12) * 15, 27)
    sinogram = project(truth) + 4e-4 * torch.randn(12, 27)
    rough = project.rough_image(sinogram)
    model = models.UNet((8, 16, 16), scale=float(rough.max()), dropout=0.01)
    inputs, state = torch.rand_like(rough), torch.get_rng_state()
    tomography.fit_image_prior(model, inputs, project, sinogram, steps=1000, progress=False)
    assert imaging.psnr(model(inputs), truth) > imaging.psnr(rough, truth) + 1
    assert torch.equal(torch.get_rng_state(), state) and not model.training


def test_the_default_unet_has_over_a_million_weights():
    assert sum(p.numel() for p in models.UNet().parameters() if p.ndim > 1) > 10**6


@pytest.mark.parametrize("patch", [1, 3, 10])
def test_patch_log_likelihood_matches_scipy_with_ragged_edges(patch):
    deviations = torch.randn(5, 2, 1, 7, 5).double().cumsum(-1)
    mean, truth = torch.randn(2, 2, 1, 7, 5).double()
    total = 0.0
    for image in range(2):
        for top in range(0, 7, patch):
            for left in range(0, 5, patch):
                where = (..., image, 0, slice(top, top + patch), slice(left, left + patch))
                draws = deviations[where].flatten(1).numpy()
                covariance = draws.T @ draws / 5
                normal = multivariate_normal(cov=(covariance + np.diag(covariance.diagonal())) / 2)
                total += normal.logpdf((truth - mean)[where].flatten().numpy())
    found = imaging.log_likelihood(Prediction(mean, deviations, Gaussian(9.0)), truth, patch)
    assert found == pytest.approx(total / 70)


def test_coverage_and_psnr():
    spread = torch.rand(100, 100) + 0.1
    prediction = Prediction(torch.zeros(100, 100), torch.stack([spread, -spread]), Gaussian(9.0))
    truth = spread * torch.randn(100, 100)
    assert imaging.coverage(prediction, truth, 0.8) == pytest.approx(0.8, abs=0.015)
    assert imaging.psnr(2 * torch.eye(4) + 0.02, 2 * torch.eye(4)) == pytest.approx(40, abs=1e-3)
    with pytest.raises(ValueError, match="same in every sample"):
        imaging.log_likelihood(prediction.plain(), truth)
    with pytest.raises(ValueError, match=r"\(100, 100\).*\(100,\)"):
        imaging.coverage(prediction, truth[0])
