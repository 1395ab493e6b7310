"""Parallel- and fan-beam projection by the ASTRA toolbox, as a differentiable operator."""

import math
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import lsqr
from torch import Tensor

from linlap.runtime.arguments import check_positive, check_whole

_ROUGH_STEPS = 8  # of least squares; later ones fit the noise


class Projector:
    """Maps images (..., size, size) to sinograms (..., angles, detectors) of line integrals.

    `angles` are in degrees, and all lengths in one unit. By default the detector spans the image's
    width. Giving both distances, from the source to the centre of rotation and to the detector,
    makes the beam a fan on a flat detector. The orientation is ASTRA's.

    >>> from linlap import tomography
    >>> tomography.Projector(2, angles=[0], detectors=2)(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    tensor([[4., 6.]])
    """

    def __init__(
        self,
        size: int,
        angles: Any,
        detectors: int,
        *,
        pixel_size: float = 1.0,
        detector_spacing: float | None = None,
        source_to_centre: float | None = None,
        source_to_detector: float | None = None,
    ) -> None:
        degrees = np.asarray(angles, dtype=np.float64).ravel()
        if not (len(degrees) and np.isfinite(degrees).all()):
            raise ValueError("angles must be finite numbers, in degrees, and at least one.")
        check_whole("size", size, 1)
        check_whole("detectors", detectors, 1)
        check_positive(pixel_size=pixel_size, detector_spacing=detector_spacing)
        fan: tuple[float, ...] = ()
        if source_to_centre is not None or source_to_detector is not None:
            near, far = source_to_centre or 0, source_to_detector or 0
            if not size * pixel_size / math.sqrt(2) < near <= far:
                raise ValueError(
                    "A fan beam needs source_to_centre, which must put the source outside the "
                    f"image, and a source_to_detector that is no smaller; got {near} and {far}."
                )
            fan = (near, far - near)
        magnification = sum(fan) / fan[0] if fan else 1
        spacing = detector_spacing or magnification * size * pixel_size / detectors
        self.image_shape, self.sinogram_shape = (size, size), (len(degrees), detectors)
        self._matrix = _system_matrix(
            size, pixel_size, spacing, detectors, np.radians(degrees), fan
        )

    def __call__(self, images: Tensor) -> Tensor:
        if images.shape[-2:] != self.image_shape:
            raise ValueError(
                f"The geometry takes images of shape {self.image_shape}, but these have shape "
                f"{tuple(images.shape)}."
            )
        return _Product.apply(images.flatten(-2), self._matrix).unflatten(-1, self.sinogram_shape)

    def adjoint(self, sinograms: Tensor) -> Tensor:
        """Return the back-projection, without a filter."""
        self.check(sinograms)
        return _Product.apply(sinograms.flatten(-2), self._matrix.T).unflatten(-1, self.image_shape)

    def check(self, sinograms: Tensor) -> None:
        """Refuse sinograms that this geometry cannot have given."""
        if sinograms.shape[-2:] != self.sinogram_shape:
            swapped = sinograms.shape[-2:] == self.sinogram_shape[::-1]
            raise ValueError(
                f"The sinogram has shape {tuple(sinograms.shape)}, but the geometry gives "
                f"{self.sinogram_shape}, as (angles, detectors). "
                + ("Transpose it." if swapped else "Give one angle for each of its rows.")
            )
        if not sinograms.isfinite().all():
            raise ValueError("The sinogram contains NaN or infinity. Fill in its dead pixels.")

    def rough_image(self, sinogram: Tensor) -> Tensor:
        """Return a quick reconstruction, (1, 1, size, size): least squares, stopped early."""
        self.check(sinogram)
        if sinogram.numel() != self._matrix.shape[0]:
            raise ValueError(f"Give one sinogram, not a batch of shape {tuple(sinogram.shape)}.")
        values = lsqr(
            self._matrix, sinogram.detach().flatten().double().cpu().numpy(), iter_lim=_ROUGH_STEPS
        )
        return torch.from_numpy(values[0]).view(1, 1, *self.image_shape).to(sinogram)


def _system_matrix(
    size: int, pixel: float, spacing: float, detectors: int, angles: Any, fan: tuple[float, ...]
) -> Any:
    """Return ASTRA's sparse matrix: faster than its CPU projectors, and with an exact adjoint."""
    try:
        import astra
    except ImportError as error:
        raise ImportError(
            'Projection needs ASTRA: pip install ".[ct]" in linlap\'s folder.'
        ) from error
    # In units of a pixel, with strips for rays so that wide detectors see every pixel.
    lengths = [length / pixel for length in fan]
    rays = astra.create_proj_geom(
        "fanflat" if fan else "parallel", spacing / pixel, detectors, angles, *lengths
    )
    projector = astra.create_projector(
        "strip_fanflat" if fan else "strip", rays, astra.create_vol_geom(size, size)
    )
    try:
        handle = astra.projector.matrix(projector)
        matrix = astra.matrix.get(handle) * pixel
        astra.matrix.delete(handle)
    finally:
        astra.projector.delete(projector)
    return matrix


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, vectors: Tensor, matrix: Any) -> Tensor:
        context.matrix = matrix
        columns = vectors.detach().reshape(-1, vectors.shape[-1]).T.cpu().numpy()
        return (
            torch.from_numpy((matrix @ columns).T.copy()).to(vectors).view(*vectors.shape[:-1], -1)
        )

    @staticmethod
    def backward(context: Any, cotangents: Tensor) -> tuple[Tensor, None]:
        return _Product.apply(cotangents, context.matrix.T), None
