"""Whether a label map in a result folder is a fair sample of what the model can do."""

from pathlib import Path
from typing import Literal

from atlasweave.results.checksums import FileGroup
from atlasweave.results.corrections import with_resaved
from atlasweave.results.records import ScanRecord, read_record
from atlasweave.results.scan_files import (
    EXTRA_FORMATS,
    LABELS_ENDING,
    MASKS,
    label_maps_in,
    scan_group,
)

type Provenance = Literal["model", "corrected", "atlas"]


def provenance_of(path: Path) -> Provenance | None:
    """Where the labels in a file come from; None if `segment` did not write that file.

    They are `corrected` if a person edited this file or the one that it was made from, whether
    or not `segment` has run since. They are `atlas` if the library held this very scan.
    """
    path = Path(path).absolute()
    if path.parent.name == MASKS and path.is_dir():  # they are made from the label map
        return provenance_of(path.parents[1] / (path.name + LABELS_ENDING))
    places = [(path.parent, LABELS_ENDING)]
    if ending := EXTRA_FORMATS.get(path.parent.name):
        places.append((path.parent.parent, ending))
    for folder, ending in places:
        name, file = path.name.removesuffix(ending), path.relative_to(folder).as_posix()
        group = scan_group(folder, name)
        if file in label_maps_in(group):
            record = read_record(folder, name)
            if group.origin.correction or with_resaved(group, record).is_foreign(file):
                return "corrected"
            return "atlas" if record and _is_atlas(group, record) else "model"
    return None


def _is_atlas(group: FileGroup, record: ScanRecord) -> bool:
    if group.origin.library:
        return record.same_as_atlas is not None
    # Release 0.2.0 did not compare voxels. It lists the atlas that fits best first.
    return record.atlases_used[:1] == (record.name,)
