import os
from contextlib import closing

from ddp_bench.loader.decoded.node import NodeCache
from ddp_bench.loader.decoded.store import Store, key_of
from tests.e2e.running import until

MIB = 2**20


def test_pages_are_made_ready_ahead_of_the_entries_and_none_is_changed(tmp_path):
    with closing(NodeCache(str(tmp_path), 256 * MIB)) as cache:
        store, data = Store(cache._file), os.urandom(9 * MIB)
        assert store.add(key_of(b"a"), data=data)
        until(lambda: os.fstat(cache._file).st_blocks * 512 >= 16 * MIB, 30)
        assert os.fstat(cache._file).st_blocks * 512 <= 20 * MIB
        assert store.read(store.find(key_of(b"a"))) == data
