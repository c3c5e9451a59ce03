import copy

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from ddp_bench.trials.datasets.rewrite import rewrite
from ddp_bench.trials.datasets.v2_transforms import v2_call

STATS = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]
FLOAT = v2.ToDtype(torch.float32, scale=True)
COMPOSES = {
    "v1": v1.Compose([v1.Resize(40), v1.CenterCrop(32), v1.ToTensor(), v1.Normalize(*STATS)]),
    "random": v1.Compose([v1.RandomResizedCrop(32), v1.RandomHorizontalFlip(), v1.ToTensor()]),
    "v2": v2.Compose([v2.Resize((32, 32)), v2.ToImage(), FLOAT, v2.Normalize(*STATS)]),
    "v2, tensors first": v2.Compose(
        [v2.ToImage(), v2.CenterCrop(32), FLOAT, v2.Normalize(*STATS), v2.ToPureTensor()]
    ),
    "v2, in two parts": v2.Compose([v2.Resize((32, 32)), v2.ToImage(), FLOAT]),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    (root / "class").mkdir()
    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    for name in ("0.jpg", "1.bmp"):
        Image.fromarray(coarse).resize((80, 60)).save(root / "class" / name)
    return root


def image_of(dataset, index):
    torch.manual_seed(index)
    return dataset[index][0]


@pytest.mark.parametrize("pipeline", ["uint8", "tensor"])
@pytest.mark.parametrize("name", COMPOSES)
def test_the_pasted_code_is_what_is_measured_and_gives_the_same_images(root, name, pipeline):
    dataset = datasets.ImageFolder(root, COMPOSES[name])
    before = dict(vars(dataset)), list(dataset.transform.transforms)
    changed = rewrite(dataset, pipeline)
    assert (vars(dataset), dataset.transform.transforms) == before
    for index in range(2):
        images = image_of(changed.source, index)
        pasted = {"dataset": copy.copy(dataset), "images": images, "device": "cpu"}
        exec(changed.code, pasted)
        assert images.dtype == torch.uint8
        assert torch.equal(image_of(pasted["dataset"], index), images)
        assert (pasted["images"] - image_of(dataset, index)).abs().max() <= 2 / 255 / 0.2


def test_it_reaches_into_loaders_and_wrappers_and_changes_none_of_them(root):
    inner = datasets.ImageFolder(root, COMPOSES["v1"])
    loader = DataLoader(Subset(ConcatDataset([inner, inner]), [0, 3]), batch_size=2)
    assert next(iter(rewrite(loader, "tensor").source))[0].dtype == torch.uint8
    assert next(iter(loader))[0].dtype == torch.float32


def test_floats_are_still_sent_where_a_transform_follows_normalize(root):
    steps = [v1.CenterCrop(32), v1.ToTensor(), v1.Normalize(*STATS), v1.RandomErasing(p=0)]
    dataset = datasets.ImageFolder(root, v1.Compose(steps))
    changed = rewrite(dataset, "tensor")
    assert rewrite(dataset, "uint8") is None
    assert not changed.sends_uint8
    assert torch.allclose(changed.source[0][0], dataset[0][0], atol=1e-5)


def test_the_users_own_transform_or_loader_keeps_its_pillow_image(root):
    blurred = v1.Compose([v1.Lambda(lambda image: image.rotate(5)), v1.ToTensor()])
    own_loader = datasets.ImageFolder(root, COMPOSES["v1"], loader=Image.open)
    for dataset in (datasets.ImageFolder(root, blurred), own_loader):
        assert rewrite(dataset, "tensor") is None
        assert rewrite(dataset, "uint8").source[0][0].dtype == torch.uint8
    assert rewrite(list(range(9)), "uint8") is None


@pytest.mark.parametrize(
    "transform",
    [
        v1.RandomCrop(32, padding=4, padding_mode="reflect"),
        v1.ColorJitter(0.4, 0.4, 0.4, 0.1),
        v1.RandomRotation(10, v1.InterpolationMode.BILINEAR),
        v1.RandAugment(3, 7),
        v1.AutoAugment(v1.AutoAugmentPolicy.CIFAR10),
        v1.RandomApply([v1.GaussianBlur(3)], p=0.3),
        v1.RandomGrayscale(0.2),
        v1.RandomErasing(0.25),
        v2.TrivialAugmentWide(),
        v2.RandomErasing(0.25),
        v2.RandomResizedCrop(32, scale=(0.5, 1), interpolation=v1.InterpolationMode.BICUBIC),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_a_transform_keeps_its_arguments_in_v2(transform):
    call = v2_call(transform)
    assert repr(eval(call.code)) == repr(call.value)
    assert call.value(torch.zeros(3, 32, 32, dtype=torch.uint8)).shape == (3, 32, 32)
    for key in ("p", "padding_mode", "hue", "degrees", "magnitude", "policy", "scale"):
        if hasattr(transform, key):
            assert np.all(np.array(getattr(call.value, key)) == np.array(getattr(transform, key)))
