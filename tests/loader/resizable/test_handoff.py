import multiprocessing
import socket
import threading

import psutil
import pytest
import torch

from ddp_bench.loader.resizable.handoff import Handoff, pack


def passed(answer):
    ours, theirs = multiprocessing.Pipe()
    receiver, sender = Handoff(ours), Handoff(theirs)
    with ours, theirs, receiver.socket, sender.socket:
        thread = threading.Timer(0.01, sender.send, [pack(answer)])
        thread.start()
        try:
            return receiver.receive()
        finally:
            thread.join()


@pytest.mark.parametrize("rows", [0, 3, 2**16], ids=["empty", "small", "large"])
def test_tensors_arrive_with_their_values_types_and_views(rows):
    table = torch.randn(rows, 4)
    sent = {"table": table, "view": table.t()[1:], "half": table.bfloat16(), "mask": table > 0}
    got, text = passed((sent, "text"))
    for name, tensor in sent.items():
        assert torch.equal(got[name], tensor) and got[name].dtype == tensor.dtype
        assert got[name].stride() == tensor.stride()
    assert text == "text" and (got["table"].is_shared() or not rows)
    got["table"].zero_()
    assert not got["view"].any()


def test_hundreds_of_shared_tensors_leave_no_descriptor_open():
    before = psutil.Process().num_fds()
    got = passed([torch.full((3,), number) for number in range(300)])
    assert [int(tensor[-1]) for tensor in got] == list(range(300))
    del got
    assert psutil.Process().num_fds() <= before


def test_the_slices_of_one_storage_share_one_mapping():
    table = torch.arange(1000)
    windows = [passed(table[start : start + 5]) for start in range(20)]
    assert len({window.untyped_storage().data_ptr() for window in windows}) == 1


def test_a_default_socket_timeout_does_not_reach_it():
    socket.setdefaulttimeout(0.001)
    try:
        assert passed(torch.ones(2**20)).all()
    finally:
        socket.setdefaulttimeout(None)
