"""Several ranks' mailboxes in one process, over a real store."""

import threading
import time
import weakref
from collections import Counter

import torch.distributed as dist

from ddp_bench.job.in_rank import mailbox
from tests.e2e.running import until


def mailbox_of(store, rank, size):
    box = mailbox.Mailbox(lambda: store)
    box.rank, box.world_size = rank, size
    return box


class Chat:
    name, most_writers = "chat", 3

    def __init__(self, box, says):
        self.box, self.says, self.heard = box, says, {}
        box.subscribe(self)

    def pause_s(self):
        return 0.01

    def bulletin(self):
        return self.says

    def letter(self, is_last):
        return self.says

    def read_bulletin(self, bulletin):
        self.heard[0] = bulletin

    def read_letters(self, letters):
        self.heard |= letters

    def awaits_letters(self):
        return False

    def flush(self):
        pass


class Counted:
    """A store that counts its requests by thread."""

    def __init__(self, store):
        self.store, self.requests = store, Counter()

    def __getattr__(self, name):
        self.requests[threading.current_thread()] += 1
        return getattr(self.store, name)


def test_all_read_the_bulletin_and_only_the_first_ranks_write(store):
    counted, keys = Counted(store), store.num_keys()
    ranks = [Chat(mailbox_of(counted, rank, 5), b"%d" % rank) for rank in reversed(range(5))][::-1]
    until(lambda: ranks[0].heard == {1: b"1", 2: b"2"} and all(rank.heard for rank in ranks))
    ranks[0].says = b"news"
    until(lambda: ranks[4].heard == {0: b"news"})
    for rank in ranks:
        rank.box.group_changed(None)
    assert store.num_keys() == keys + 3
    assert threading.main_thread() not in counted.requests


def test_after_a_restart_on_the_same_store_no_old_letter_is_believed(store):
    old = Chat(mailbox_of(store, 0, 2), b"old"), Chat(mailbox_of(store, 1, 2), b"old")
    until(lambda: old[0].heard)
    for rank in old:
        rank.box.group_changed(None)
    leader = Chat(mailbox_of(store, 0, 2), b"new")
    leader.box.group_changed(None)
    assert not leader.heard

    follower = Chat(mailbox_of(store, 1, 2), b"again")  # it finds the last leader's bulletin
    until(lambda: follower.heard)
    leader = Chat(mailbox_of(store, 0, 2), b"newer")
    until(lambda: (leader.heard, follower.heard) == ({1: b"again"}, {0: b"newer"}))
    for rank in (leader, follower):
        rank.box.group_changed(None)


def test_a_rank_of_a_large_job_asks_rarely(store):
    counted = Counted(store)
    rank = Chat(mailbox_of(counted, 1000, 1024), b"")
    until(lambda: counted.requests)
    time.sleep(0.5)
    assert counted.requests.total() == 1
    rank.box.group_changed(None)


def test_the_store_is_let_go_with_the_group():
    stores = [Counted(dist.HashStore())]
    box, alive = mailbox.Mailbox(stores.pop), weakref.ref(stores[0])
    box.rank, box.world_size = 0, 2
    Chat(box, b"")
    assert alive()
    box.group_changed(None)
    assert not alive()


def test_a_store_that_hangs_holds_up_only_our_thread(monkeypatch):
    released = threading.Event()

    class Hung:
        def check(self, keys):
            released.wait()
            raise RuntimeError("Connection reset by peer")

    monkeypatch.setattr(mailbox, "_AT_DESTROY_S", 0.05)
    before = set(threading.enumerate())
    Chat(mailbox_of(Hung(), 1, 2), b"").box.group_changed(None)
    (stuck,) = set(threading.enumerate()) - before
    released.set()
    until(lambda: not stuck.is_alive())
