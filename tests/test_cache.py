import os
import shutil
import tempfile

import pytest

from hst_jax.cache import cache_folder
from hst_jax.cli import main
from hst_jax.errors import UserError


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Where the cache of a user without a home goes."""
    monkeypatch.delenv("HST_JAX_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"hst-jax-{os.getuid()}"


def test_only_a_user_without_a_home_gets_a_temporary_cache(stand_in, tmp_path):
    (tmp_path / "home").mkdir()
    assert cache_folder() == tmp_path / "home/.cache/hst-jax"
    shutil.rmtree(tmp_path / "home")
    assert cache_folder() == stand_in / "hst-jax"


@pytest.mark.parametrize("trap", ["open to all", "a link"])
def test_a_temporary_cache_that_others_control_is_refused(stand_in, tmp_path, trap):
    if trap == "a link":
        stand_in.symlink_to(tmp_path)
    else:
        stand_in.mkdir()
        stand_in.chmod(0o777)
    with pytest.raises(UserError, match="XDG_CACHE_HOME"):
        cache_folder()


def test_a_home_that_does_not_exist_is_named(capsys):
    assert main(["check", "--data=~no-such-user/data"]) == 1
    assert "~no-such-user has no home folder" in capsys.readouterr().err
