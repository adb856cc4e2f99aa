"""Writes that appear whole or not at all."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STAGING_FOLDER = ".partial"


@contextmanager
def published(destination: Path) -> Iterator[Path]:
    """Yield a path of the same name to write a file or folder to, then move it into place."""
    staging = destination.parent / STAGING_FOLDER / uuid.uuid4().hex
    staging.mkdir(parents=True)
    try:
        yield staging / destination.name
        (staging / destination.name).replace(destination)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        with suppress(OSError):  # another writer is still at work there
            staging.parent.rmdir()
