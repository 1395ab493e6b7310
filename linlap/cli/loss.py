"""The loss that a network was trained with, from the options of `linlap fit`."""

from dataclasses import replace
from typing import Any

from linlap.cli.preprocessing import parse_numbers
from linlap.likelihoods import Likelihood, names


def read_likelihood(name: str, class_weight: str | None, missing: str) -> Likelihood:
    likelihood: Any = names.resolve(name)
    options: dict[str, Any] = {"missing": missing}
    if class_weight is not None:
        if not likelihood.classifies:
            raise ValueError("--class-weight is for classification and binary. Leave it out.")
        key = "class_weight" if likelihood.exclusive else "pos_weight"
        options[key] = parse_numbers(class_weight, "--class-weight")
    return replace(likelihood, **options)
