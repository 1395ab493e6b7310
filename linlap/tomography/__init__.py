"""Two-dimensional computed tomography. It needs the `ct` extra, for ASTRA."""

from linlap.tomography.image_prior import fit_image_prior
from linlap.tomography.phantoms import phantom
from linlap.tomography.projection import Projector

__all__ = ["Projector", "fit_image_prior", "phantom"]
