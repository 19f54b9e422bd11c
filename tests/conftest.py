import os
from collections import namedtuple
from pathlib import Path

import pytest

Outcome = namedtuple("Outcome", "status out err")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("UGCL_DATA")
    if not folder:
        pytest.skip("UGCL_DATA does not name a folder of real data")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Commands that the tests start share compiled programs, and leave the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UGCL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def ugcl(monkeypatch, capsys):
    """Run the command in this process: `ugcl(*arguments)` gives status, output and errors."""
    from ugcl_jax.cli import backend, main

    # These would change the process for every later test.
    monkeypatch.setattr(backend, "_cache_compilations", lambda: None)
    monkeypatch.setattr(backend, "_keep_freed_memory", lambda: None)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["ugcl", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main.main()
        return Outcome(stop.value.code, *capsys.readouterr())

    return run
