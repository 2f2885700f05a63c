"""The two ways in which the emulator refuses a kernel."""

from numbers import Integral


class RuleError(Exception):
    """A kernel broke a rule of NKI or of the chip."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RuleError(message)


def require_ints(subject: str, *values: object) -> None:
    require(
        all(isinstance(value, Integral) and -(2**31) <= int(value) < 2**32 for value in values),
        f"{subject} takes only 32-bit ints that are known while tracing",
    )


def refuse_options(function: str, **given: object) -> None:
    """Refuse options that are legal NKI but outside the model. Each is true if it was used."""
    for option, used in given.items():
        if used:
            raise NotImplementedError(f"the emulator does not model this {option}= of {function}")


def missing_name(module: str, name: str) -> AttributeError:
    return AttributeError(f"{module}.{name} is outside the subset of NKI that the emulator models")
