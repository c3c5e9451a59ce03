import pytest


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """No test reads or writes the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def one_observation_each(monkeypatch):
    """Further ones only sharpen the figures. Forked programs see this."""
    monkeypatch.setattr("ddp_bench.search.race.MOST_OBSERVATIONS", 1)
