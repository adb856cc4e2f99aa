"""Other people's programs, which some tests run."""

import os
import shutil

import pytest


def program(*names):
    """The first of these on PATH. Without any, the test is skipped, or fails under CI_TOOLS=1."""
    for name in names:
        if path := shutil.which(name):
            return path
    stop = pytest.fail if os.environ.get("CI_TOOLS") == "1" else pytest.skip
    stop(f"needs {names[0]} on PATH")
