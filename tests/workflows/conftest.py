import pytest

import atlasweave


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(quick_library, own_scans, out):
    """Segment the folder of scans, and return each one's status."""

    def run(scans=own_scans, **options):
        return [
            result.status for result in atlasweave.segment(quick_library, scans, out, **options)
        ]

    return run


@pytest.fixture
def scan(own_scans):
    return own_scans / "phantom04.nii.gz"
