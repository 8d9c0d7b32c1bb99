import os
from pathlib import Path

import pytest
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import HealthCheck, settings

from tests import shapes

# Before JAX starts: every test shards over two devices, whatever the machine has.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
# The tests' models are tiny, so nearly all of their time would go into optimising the code.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

shapes.check_annotations()

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep prepared data and compiled programs out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HST_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("HST_JAX_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
    if not folder.is_dir():
        pytest.skip(f"no real data at {folder}: set HST_JAX_TEST_DATA")
    return folder.resolve()


@pytest.fixture
def bucket(monkeypatch):
    """An empty store in memory behind every gs:// path that goes through etils."""

    class Bucket(MemoryFileSystem):
        protocol = "gs"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("gs:/"))

    Bucket.store, Bucket.pseudo_dirs = {}, [""]
    bucket = Bucket()
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda name: bucket)
    monkeypatch.setenv("EPATH_USE_TF", "false")
    return bucket
