import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def library():
    return Path(os.environ["MILLSTONE_ORT"])
