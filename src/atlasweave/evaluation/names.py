"""What the structures of the pairs are called."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from atlasweave.evaluation.pairing import Pair, path_of
from atlasweave.formats.datasets.cases import declared_structures
from atlasweave.formats.files import Refusal, ending_of, is_dicom
from atlasweave.formats.labels import named_structures
from atlasweave.formats.scans import Source
from atlasweave.formats.structure_names import undecorated
from atlasweave.formats.structures import (
    merged_by_name,
    read_dataset_labels,
    read_itksnap_labels,
)
from atlasweave.image.volumes import Structure


def find_structures(pairs: Sequence[Pair], names: Path | None) -> tuple[Structure, ...]:
    """The names in the given file, or else beside the labels; then those inside the labels."""
    declared = _read_names(names) if names else _names_nearby(pairs[0])
    sides = [_named(pair.predicted) for pair in pairs], [_named(pair.truth) for pair in pairs]
    known = {undecorated(structure.name) for structure in declared}
    for pair, *named in zip(pairs, *sides, strict=True):
        loose = [structure for side in named for structure in side if not structure.id]
        if loose and not all(named) and not any(undecorated(mask.name) in known for mask in loose):
            if (folder := path_of(pair.truth)) and folder.is_dir():
                problem = f"has no label map named {pair.name}, and no mask of a known structure"
                fix = "Give two files or, for a folder of masks, a dataset.json with --names"
                raise Refusal(folder, problem, fix)
            problem = "one side has names without ids, and the other ids without names"
            raise Refusal(pair.name, problem, "Link them with --names and a dataset.json")
    return merged_by_name(declared, *sides[0], *sides[1])


def _named(source: Source) -> list[Structure]:
    path = path_of(source)
    return [] if path and ending_of(path).startswith(".nii") else named_structures(source)


def _read_names(path: Path) -> tuple[Structure, ...]:
    is_json = path.suffix.lower() == ".json"
    found = read_dataset_labels(path) if is_json else read_itksnap_labels(path)
    if not found:
        raise Refusal(path, "names no structures", "Give a dataset.json or an ITK-SNAP label file")
    return found


def _names_nearby(pair: Pair) -> tuple[Structure, ...]:
    truth, predicted = path_of(pair.truth), path_of(pair.predicted)
    folders = [*truth.absolute().parents[:2]] if truth else []
    if predicted:  # `segment` puts DICOM one folder below its list of labels
        folders += predicted.absolute().parents[: 2 if is_dicom(predicted) else 1]
    for folder in folders:
        with suppress(Refusal):  # nobody asked for these files
            if found := declared_structures(folder):
                return found
    return ()
