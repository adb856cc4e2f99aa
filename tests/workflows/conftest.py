import pytest

import atlasweave
from atlasweave.formats.readers.nifti import open_nibabel


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(quick_library, scan_folder, out):
    """Segment the folder of scans, and return each one's status."""

    def run(scans=scan_folder, **options):
        return [
            result.status for result in atlasweave.segment(quick_library, scans, out, **options)
        ]

    return run


@pytest.fixture
def scan(scan_folder):
    return scan_folder / "phantom04.nii.gz"


@pytest.fixture
def opened(monkeypatch):
    """A log of the NIfTI files that are opened."""
    paths = []

    def logged(path):
        paths.append(path)
        return open_nibabel(path)

    monkeypatch.setattr("atlasweave.formats.scans.open_nibabel", logged)
    return paths
