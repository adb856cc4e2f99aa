"""One tiny phantom library for all tests, and stand-ins for tests of the plumbing."""

import shutil

import pytest

import atlasweave
from atlasweave.evaluation.phantom import phantom_cohort, write_dataset
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.library.library import Learned
from atlasweave.methods.estimate import Estimate

ATLAS_COUNT, SCAN_COUNT, SIZE = 4, 3, 32


@pytest.fixture(scope="session")
def phantom_dataset(tmp_path_factory):
    """A Decathlon folder: atlases phantom00 to 03, test scans phantom04 to 06. Do not change it."""
    folder = tmp_path_factory.mktemp("phantoms") / "dataset"
    cohort = phantom_cohort(ATLAS_COUNT + SCAN_COUNT, size=SIZE)
    write_dataset(folder, cohort[:ATLAS_COUNT], cohort[ATLAS_COUNT:])
    return folder


@pytest.fixture(scope="session")
def phantom_scans(phantom_dataset):
    return sorted((phantom_dataset / "imagesTs").iterdir())


@pytest.fixture(scope="session")
def phantom_library(phantom_dataset):
    """The folder of a library built from `phantom_dataset`. Do not change it."""
    return atlasweave.build(phantom_dataset, phantom_dataset.parent / "library").path


@pytest.fixture
def quick(monkeypatch):
    """Replace `auto` by a copy of the first atlas's labels. Returns a log of what it was asked."""
    from atlasweave.methods import auto

    calls = []

    def prepare(library, atlas):
        def compute():
            calls.append(("prepare", atlas.name))
            return {"voxels": atlas.scan().voxels}

        atlas.derived("copy", library.settings, compute)

    def learn(library):
        calls.append(("learn", len(library.atlases)))
        return Learned({}, {atlas.name: dict.fromkeys(atlas.ids, 0.9) for atlas in library.atlases})

    def label(library, target, options):
        calls.append(("label", target.scan.grid.shape))
        first = library.atlases[0]
        return Estimate(SoftLabels.of(first.labels()), (first.name,), {1: 0.5})

    monkeypatch.setattr(auto, "alike_in_pose", lambda library: library)
    monkeypatch.setattr(auto, "joined_in_pose", lambda library, added: library)
    monkeypatch.setattr(auto, "prepare", prepare)
    monkeypatch.setattr(auto, "learn", learn)
    monkeypatch.setitem(auto.METHODS, "auto", label)
    return calls


@pytest.fixture
def quick_library(quick, phantom_dataset, tmp_path):
    """A library of the test's own, built with the stand-in."""
    folder = atlasweave.build(phantom_dataset, tmp_path / "library").path
    quick.clear()
    return folder


@pytest.fixture
def scan_folder(phantom_dataset, tmp_path):
    """A folder of the test scans, free to change."""
    return shutil.copytree(phantom_dataset / "imagesTs", tmp_path / "scans")
