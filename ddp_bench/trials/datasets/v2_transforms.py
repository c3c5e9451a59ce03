"""A torchvision transform, v1 or v2, built again in v2, together with the code that builds it."""

import inspect
from typing import Any, NamedTuple

import torch
from torchvision.transforms import InterpolationMode, v2

from ddp_bench.base.suppression import suppress


class Expression(NamedTuple):
    """A Python value, together with source code that builds it."""

    value: Any
    code: str


def class_name(transform: Any) -> str | None:
    """The class of a torchvision transform, and None for any other callable."""
    is_torchvisions = type(transform).__module__.startswith("torchvision.transforms")
    return type(transform).__name__ if is_torchvisions else None


def v2_call(transform: Any) -> Expression:
    """Builds a transform again in v2, from the attributes in which it keeps its arguments.

    Raises TypeError for a transform that is not torchvision's, or that holds something which cannot
    be written out.
    """
    name = class_name(transform)
    if name is None or not hasattr(v2, name):
        raise TypeError(f"{transform} is not in v2")
    arguments = {}
    for key, parameter in inspect.signature(getattr(v2, name)).parameters.items():
        if not hasattr(transform, key):
            continue
        argument = _expression(getattr(transform, key))
        default = None
        with suppress(TypeError):  # it has no default
            default = _expression(parameter.default).code
        if argument.code != default:
            arguments[key] = argument
    value = getattr(v2, name)(**{key: argument.value for key, argument in arguments.items()})
    listed = ", ".join(f"{key}={argument.code}" for key, argument in arguments.items())
    return Expression(value, f"v2.{name}({listed})")


def _expression(value: Any) -> Expression:
    """One argument of a transform, with the code that writes it out."""
    if isinstance(value, str) and value in [mode.value for mode in InterpolationMode]:
        value = InterpolationMode(value)
    if isinstance(value, InterpolationMode | v2.AutoAugmentPolicy):
        return Expression(value, f"v2.{type(value).__name__}.{value.name}")
    if isinstance(value, list | tuple):
        items = [_expression(item) for item in value]
        listed = ", ".join(item.code for item in items)
        return Expression([item.value for item in items], f"[{listed}]")
    if value is None or isinstance(value, int | float | str | torch.dtype):
        return Expression(value, repr(value))
    return v2_call(value)
