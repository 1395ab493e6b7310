"""Checks of the options that users give."""

from numbers import Integral


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}.")


def check_positive(**limits: float | None) -> None:
    for name, value in limits.items():
        if value is not None and not value > 0:
            raise ValueError(
                f"{name} must be positive; got {value!r}. Leave it out for the default."
            )


def check_whole(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}.")


def check_rate(name: str, rate: float, usual: float) -> None:
    if not 0 < rate < 1:
        raise ValueError(f"{name} is a probability between 0 and 1, such as {usual}; got {rate}.")
