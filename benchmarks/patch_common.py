"""What the patch benchmarks share."""

from functools import cache

from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import read_scan
from atlasweave.image.target import Target
from atlasweave.image.volumes import LabelMap
from atlasweave.library.atlas import to_indices
from atlasweave.workflows.build import assemble, opened_dataset, store_cases

COARSE_ABDOMEN = {"voxel_mm": 3.4, "atlases": 10}


@cache
def library_of(dataset, cache_folder):
    """A data set's atlases, without what only `auto` needs."""
    cases = opened_dataset(dataset)
    atlases, structures = store_cases(cases, cache_folder / "patches" / dataset.name)
    return assemble(atlases, structures, prepared=False, learned=False)


def scans_to_test(dataset, count):
    """Evenly spaced among the test scans."""
    images = sorted((dataset / "imagesTs").glob("[!.]*.nii.gz"))
    return images[:: max(len(images) // count, 1)][:count]


def target_and_truth(image, library):
    scan = read_scan(image)
    labels = read_labels(image.parents[1] / "labelsTs" / image.name, on=scan).labels
    target = Target.of(scan.scan)
    ids = [structure.id for structure in library.structures]
    return target, LabelMap(
        to_indices(target.orientation.turn(labels.voxels), ids), target.scan.grid
    )
