import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data_dir():
    """The folder of labelled data, which holds fundus/, oct/ and em/."""
    if folder := os.environ.get("JAXVESSEL_DATA"):
        return Path(folder).resolve()
    reason = "needs the labelled data: set JAXVESSEL_DATA"
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
