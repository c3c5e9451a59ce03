"""The threads of a worker that talk to its rank."""

import queue
from multiprocessing import Pipe

import pytest
import torch

from ddp_bench.base.process import descriptors
from ddp_bench.loader.resizable.handoff import Handoff, pack
from ddp_bench.loader.resizable.worker_loop import _write


def test_the_rank_does_not_wait_for_an_answer_that_could_not_be_sent():
    ours, theirs = Pipe()
    sender, receiver = Handoff(theirs), Handoff(ours)
    packed = pack(torch.ones(2**20).share_memory_())
    assert packed.descriptors
    descriptors.close_all(packed.descriptors)  # so that sending them fails
    answers = queue.SimpleQueue()
    answers.put(packed)
    _write(sender, answers)
    with pytest.raises(EOFError):
        receiver.receive()
