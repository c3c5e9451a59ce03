from types import SimpleNamespace

from ddp_bench.trials.engine import findings


class Files:
    def __init__(self, paths):
        self.samples = [(str(path), 0) for path in paths]

    def __len__(self):
        return len(self.samples)


def test_a_listing_that_is_cut_short_is_scaled_up_although_it_repeats_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "_FILES_LISTED", 10)
    paths = [tmp_path / f"{number}.jpg" for number in range(100)]
    for path in paths:
        path.write_bytes(bytes(1000))
    loader = SimpleNamespace(dataset=Files([paths[0], *paths[:-1]]))
    rank = SimpleNamespace(rank=0, loader=lambda case: loader)
    assert findings._file_bytes(rank, None) == 90_000  # nine files in ten samples
