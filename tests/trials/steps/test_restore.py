import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from ddp_bench.base._compat import release_pinned_cache
from ddp_bench.base.errors import UserError
from ddp_bench.trials.steps.restore import preserved, preserved_random_state


class Training:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=20)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        self.objects = self.model, self.optimizer, self.scheduler, self.scaler

    def step(self):
        self.optimizer.zero_grad()
        loss = self.model(torch.randn(5, 4)).square().mean()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        return loss.item(), self.scaler.get_scale(), self.scheduler.get_last_lr()


@pytest.mark.parametrize("steps_before", [0, 3])
def test_training_goes_on_as_if_nothing_had_run(steps_before):
    plain = Training()
    expected = [plain.step() for _ in range(8)]
    training = Training()
    got = [training.step() for _ in range(steps_before)]
    with preserved(training.objects), preserved_random_state():
        for _ in range(3):
            training.step()
    assert bool(training.optimizer.state) == bool(steps_before)
    assert got + [training.step() for _ in range(8 - steps_before)] == expected
    torch.testing.assert_close(
        training.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0
    )


def test_the_same_objects_hold_it_again_even_after_an_exception():
    training = Training()
    training.step()
    first, norm, _, last = training.model
    last.weight.grad = None
    norm.eval()

    def held():
        return [first.weight, first.weight.grad, training.optimizer.state[first.weight]["exp_avg"]]

    before, group = held(), training.optimizer.param_groups[0]
    values, addresses = [each.clone() for each in before], [each.data_ptr() for each in before]
    with pytest.raises(KeyboardInterrupt), preserved(training.objects):
        training.model.train()
        training.step()
        first.weight.data = torch.zeros(8, 4)
        first.bias.requires_grad_(False)
        raise KeyboardInterrupt
    assert list(map(id, held())) == list(map(id, before))
    assert [each.data_ptr() for each in held()] == addresses
    assert all(map(torch.equal, held(), values))
    assert training.optimizer.param_groups[0] is group
    assert last.weight.grad is None
    assert (first.training, norm.training, first.bias.requires_grad) == (True, False, True)


def test_state_that_no_state_dict_shows():
    model = nn.Embedding(4, 2, sparse=True)
    model(torch.tensor([1])).sum().backward()
    model.register_buffer("queue", torch.zeros(2), persistent=False)
    model.calls, model.history, model.mask = 0, [], torch.ones(1).expand(3)
    with torch.inference_mode():
        model.table = torch.ones(2)
    grad = model.weight.grad.to_dense()
    with preserved(model):
        model(torch.tensor([2])).sum().backward()
        model.queue.resize_(9).fill_(1)
        model.queue = model.queue + 1
        model.calls += 1
        model.history.append(1)
        model.cache = 1
    assert (model.queue.tolist(), model.calls, model.history) == ([0, 0], 0, [])
    assert not hasattr(model, "cache")
    assert torch.equal(model.weight.grad.to_dense(), grad)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_a_scripted_module():
    model = torch.jit.script(nn.BatchNorm1d(2))
    before = copy.deepcopy(model.state_dict())
    with preserved(model):
        model(torch.randn(4, 2))
        model.eval()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training


def test_tensors_generators_and_anything_with_a_state_dict():
    class Average:
        def __init__(self):
            self.values = [1]

        def state_dict(self):
            return {"values": self.values}

        def load_state_dict(self, state):
            self.values = state["values"]

    average, count = Average(), torch.tensor(0.0)
    generators = (
        torch.Generator(),
        random.Random(),
        np.random.default_rng(),
        np.random.RandomState(),
    )

    def draw():
        return [torch.rand(1, generator=generators[0]), *(g.random() for g in generators[1:])]

    with preserved([average, count, generators]):
        average.values.append(2)
        count.neg_()
        drawn = draw()
    assert (average.values, count.signbit().item(), draw()) == ([1], False, drawn)


@pytest.mark.parametrize(
    ("thing", "message"), [("model", "a str"), (print, "cannot put"), (nn.LazyLinear(2), "lazy")]
)
def test_what_cannot_be_put_back_is_refused_first(thing, message):
    with pytest.raises(UserError, match=message), preserved([nn.Linear(1, 1), thing]):
        pytest.fail("the body ran")


def test_global_random_state_is_kept_without_starting_cuda():
    def draw():
        return random.gauss(0, 1), np.random.randn(), torch.randn(1).item()

    started = torch.cuda.is_initialized()
    draw()  # leaves a spare normal deviate in Python's and NumPy's state
    with preserved_random_state():
        drawn = draw()
    release_pinned_cache()
    assert draw() == drawn
    assert torch.cuda.is_initialized() == started
