"""Copies of a user's torchvision dataset with a cheaper pipeline, for measuring a what-if.

The user's objects are never changed. `uint8` drops the conversion to floats from the end of a
`Compose`. `tensor` also replaces the Pillow loader of an `ImageFolder`, and v1 transforms by v2.
"""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets import folder
from torchvision.transforms import v2

from ddp_bench.base.records.pipelines import PipelineChange, source_code
from ddp_bench.base.suppression import suppress
from ddp_bench.loader.inspection import loaders
from ddp_bench.loader.inspection.batches import leaves
from ddp_bench.trials.datasets.pipelines import tensor
from ddp_bench.trials.datasets.v2_transforms import class_name, v2_call

_REWRITES: tuple[Literal["tensor", "uint8"], ...] = ("tensor", "uint8")
_DEPTH = 4  # how far datasets within datasets are followed
_COMPOSE = (transforms.Compose, v2.Compose)
_TO_TENSOR = ("ToTensor", "PILToTensor", "ToImage", "ToPureTensor")
_TO_FLOAT = ("ToDtype", "ConvertImageDtype")
_IMPORTS = "from torchvision import transforms\nfrom torchvision.transforms import v2"


@dataclass(frozen=True)
class Rewrite:
    """A cheaper version of the user's dataset, with the code that would build it."""

    source: Any  # the changed copy of the Dataset or DataLoader
    code: str  # the same change, to paste
    sends_uint8: bool


def rewrite(source: Any, pipeline: Literal["uint8", "tensor"]) -> Rewrite | None:
    """Copies a Dataset or DataLoader with the cheaper pipeline.

    None if we do not recognize its own.
    """
    change = _send_uint8 if pipeline == "uint8" else _decode_to_tensors
    found: list[Rewrite] = []
    if isinstance(source, DataLoader):
        changed = loaders.altered(source, dataset=_changed(source.dataset, change, found, _DEPTH))
    else:
        changed = _changed(source, change, found, _DEPTH)
    return Rewrite(changed, found[0].code, found[0].sends_uint8) if found else None


def working_changes(dataset: Any) -> list[PipelineChange]:
    """Tries each rewrite on one sample, and returns those that work.

    A rewrite works if the sample keeps its shapes, and its image comes out as uint8 where it
    should. This reads the dataset, so call it in a disposable process.
    """
    changes = []
    for pipeline in _REWRITES:
        with suppress(Exception):  # the dataset may do anything with what its transform gives
            changed = rewrite(dataset, pipeline)
            if changed and _works(dataset, changed):
                changes.append(
                    PipelineChange(
                        pipeline=pipeline, code=changed.code, sends_uint8=changed.sends_uint8
                    )
                )
    return changes


def _works(dataset: Any, changed: Rewrite) -> bool:
    before = _tensors(dataset)
    after = _tensors(changed.source)
    if not after or [old.shape for old in before] != [new.shape for new in after]:
        return False
    became_uint8 = any(
        new.dtype == torch.uint8 and old.dtype != torch.uint8
        for old, new in zip(before, after, strict=True)
    )
    return became_uint8 == changed.sends_uint8


def _tensors(dataset: Any) -> list[torch.Tensor]:
    """The tensors in the dataset's first sample, drawn with a fixed seed."""
    torch.default_generator.manual_seed(0)
    return [leaf for leaf in leaves(dataset[0]) if isinstance(leaf, torch.Tensor)]


def _changed(
    dataset: Any, change: Callable[[Any], Rewrite | None], found: list[Rewrite], depth: int
) -> Any:
    """Copies a dataset with `change` made to it, or else to the datasets that it wraps.

    Each change that is made is also appended to `found`.
    """
    if not depth or not hasattr(dataset, "__dict__"):
        return dataset
    if result := change(dataset):
        found.append(result)
        return result.source
    before = len(found)
    parts = {}
    for name, part in vars(dataset).items():
        if isinstance(part, Dataset):
            parts[name] = _changed(part, change, found, depth - 1)
        elif isinstance(part, list) and part and isinstance(part[0], Dataset):
            parts[name] = [_changed(item, change, found, depth - 1) for item in part]
    return _copy(dataset, **parts) if len(found) > before else dataset


def _copy(dataset: Any, /, **attributes: Any) -> Any:
    twin = copy.copy(dataset)
    vars(twin).update(attributes)
    return twin


def _send_uint8(dataset: Any) -> Rewrite | None:
    """Drops the conversion to floats from the end of the dataset's `Compose`, if it has one."""
    for name, compose in vars(dataset).items():
        if type(compose) in _COMPOSE and (split := _split_conversion(list(compose.transforms))):
            kept, on_device = split
            listed = f"*dataset.{name}.transforms[:{len(kept)}]"
            if not any(class_name(step) in _TO_TENSOR for step in kept):
                kept.append(transforms.PILToTensor())
                listed += ", transforms.PILToTensor()"
            code = (
                f"{_IMPORTS}\n\n# dataset: your {type(dataset).__name__}\n"
                f"dataset.{name} = transforms.Compose([{listed}])\n{on_device}"
            )
            return Rewrite(_copy(dataset, **{name: transforms.Compose(kept)}), code, True)
    return None


def _decode_to_tensors(dataset: Any) -> Rewrite | None:
    """Replaces an ImageFolder's Pillow loader by a tensor decoder, and its transforms by v2's."""
    uses_pillow = getattr(dataset, "loader", None) in (folder.default_loader, folder.pil_loader)
    if not (isinstance(dataset, folder.DatasetFolder) and uses_pillow):
        return None
    if type(dataset.transform) not in _COMPOSE:
        return None
    steps = list(dataset.transform.transforms)
    steps, on_device = _split_conversion(steps) or (steps, "")
    steps = [v2.ToDtype(torch.float32, True) if class_name(s) == "ToTensor" else s for s in steps]
    steps = [step for step in steps if class_name(step) not in _TO_TENSOR] or [v2.ToPureTensor()]
    try:
        calls = [v2_call(step) for step in steps]
    except TypeError:  # a transform of the user's own may need a Pillow image
        return None
    listed = "".join(f"    {call.code},\n" for call in calls)
    code = (
        f"{_loader_code()}\n\n\ndataset.loader = load  # dataset: your {type(dataset).__name__}\n"
        f"dataset.transform = v2.Compose([\n{listed}])\n{on_device}"
    )
    changed = _copy(
        dataset, loader=tensor.load, transform=v2.Compose([call.value for call in calls])
    )
    return Rewrite(changed, code.strip(), bool(on_device))


def _loader_code() -> str:
    """The `tensor` pipeline's imports and its `load`."""
    head = source_code("tensor").partition("def random_box")[0]
    return re.sub(r"import random\n|\nMEAN, STD = .*\n", "", head).strip()


def _split_conversion(steps: list[Any]) -> tuple[list[Any], str] | None:
    """Splits off a closing conversion to normalized floats. None if the steps do not end in one.

    Returns the transforms before it, and the code that makes the conversion on the device.
    """
    steps = [step for step in steps if class_name(step) != "ToPureTensor" or step is not steps[-1]]
    images = "images.to(device, non_blocking=True) / 255"
    if steps and class_name(steps[-1]) == "Normalize":
        normalize = steps.pop()
        mean, std = (_floats(values) for values in (normalize.mean, normalize.std))
        images = f"v2.functional.normalize(\n    {images}, {mean}, {std}\n)"
    if not steps or class_name(last := steps.pop()) not in ("ToTensor", *_TO_FLOAT):
        return None
    if not getattr(last, "scale", True):
        return None
    return steps, f"\n# In the training step:\nimages = {images}"


def _floats(values: Any) -> list[float]:
    return [round(value, 6) for value in torch.as_tensor(values).flatten().tolist()]
