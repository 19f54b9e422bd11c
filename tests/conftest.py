import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("UGCL_DATA")
    if not folder:
        pytest.skip("UGCL_DATA does not name a folder of real data")
    return Path(folder)
