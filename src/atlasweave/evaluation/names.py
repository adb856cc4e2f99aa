"""What the structures of the pairs are called, and which of them are scored."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from atlasweave.evaluation.pairing import Pair, path_of
from atlasweave.formats.datasets.structure_lists import (
    Declaration,
    declaration_in,
    read_declaration,
)
from atlasweave.formats.files import Refusal, ending_of, is_dicom
from atlasweave.formats.labels.reading import named_structures
from atlasweave.formats.scans import Source
from atlasweave.formats.structures.choice import chosen_among, require_chosen
from atlasweave.formats.structures.label_tables import read_itksnap_labels
from atlasweave.formats.structures.names import namesakes_among, undecorated
from atlasweave.image.volumes import Structure


@dataclass(frozen=True)
class Naming:
    known: tuple[Structure, ...]
    predicted: tuple[Structure, ...]
    """What the values of a prediction that names nothing stand for."""
    chosen: frozenset[int] | None
    """The only ids to score, if there is a choice."""
    left_out: tuple[Structure, ...]
    """Those that only the truth names, beside a list that lacks them."""

    def counts(self, label: int) -> bool:
        if self.chosen is not None:
            return label in self.chosen
        return all(structure.id != label for structure in self.left_out)


def find_structures(
    pairs: Sequence[Pair], names: Path | None, truth: Source = None, choice: Sequence[str] = ()
) -> Naming:
    """The names in the given file, or else beside the labels; then those inside the labels."""
    own = _first_declaration(_folders_of_prediction(pairs[0]))
    declared = _read_names(names) if names else _beside_truth(pairs[0], truth) or own
    declared, results = declared or Declaration(), own.structures if own else ()
    sides = [_named(pair.predicted) for pair in pairs], [_named(pair.truth) for pair in pairs]
    # A truth that names its structures can take the prediction's ids.
    keys, by_key = namesakes_among(results, declared.structures, *sides[1])
    is_shared = any(
        keys[s.name] in by_key for side in (declared.structures, *sides[1]) for s in side
    )
    first = results if all(sides[1]) and is_shared and not names else ()
    listed = declared.merged([], first)
    _require_link(pairs, sides, listed)
    known, predicted = (declared.merged(files, first) for files in (sides[0] + sides[1], sides[0]))
    chosen = None
    if choice:
        chosen = require_chosen(path_of(truth) or "the truth", known, choice)
    elif declared.choice:
        chosen, _ = chosen_among(known, declared.choice)
    expected = {structure.name for structure in predicted}
    return Naming(
        known,
        results if any(structure.overlap_values for structure in results) else known,
        None if chosen is None else frozenset(structure.id for structure in chosen),
        tuple(s for s in known if s.name not in expected and declared.is_complete and not chosen),
    )


def _require_link(
    pairs: Sequence[Pair], sides: Sequence[list[list[Structure]]], declared: Sequence[Structure]
) -> None:
    known = {undecorated(name) for each in declared for name in (each.name, *each.aliases)}
    for pair, *named in zip(pairs, *sides, strict=True):
        loose = [structure for side in named for structure in side if not structure.id]
        if loose and not all(named) and not any(undecorated(mask.name) in known for mask in loose):
            if (folder := path_of(pair.truth)) and folder.is_dir():
                problem = f"has no label map named {pair.name}, and no mask of a known structure"
                fix = "Give two files or, for a folder of masks, a dataset.json with --names"
                raise Refusal(folder, problem, fix)
            problem = "one side has names without ids, and the other ids without names"
            raise Refusal(pair.name, problem, "Link them with --names and a dataset.json")


def _named(source: Source) -> list[Structure]:
    path = path_of(source)
    return [] if path and ending_of(path).startswith(".nii") else named_structures(source)


def _read_names(path: Path) -> Declaration:
    is_json = path.suffix.lower() == ".json"
    found = read_declaration(path) if is_json else Declaration(read_itksnap_labels(path))
    if found == Declaration():
        raise Refusal(path, "names no structures", "Give a dataset.json or an ITK-SNAP label file")
    return found


def _beside_truth(pair: Pair, given: Source) -> Declaration | None:
    folders = [*path.absolute().parents[:2]] if (path := path_of(pair.truth)) else []
    if (top := path_of(given)) and top.is_dir():  # an export's files may lie at any depth
        folders += [top, top.absolute().parent]
    return _first_declaration(folders)


def _folders_of_prediction(pair: Pair) -> Sequence[Path]:
    """`segment` puts further formats one folder below its list of labels."""
    if not (path := path_of(pair.predicted)):
        return []
    return path.absolute().parents[: 2 if is_dicom(path) or path.parent.name == "nrrd" else 1]


def _first_declaration(folders: Iterable[Path]) -> Declaration | None:
    for folder in folders:
        with suppress(Refusal):  # nobody asked for these files
            if (found := declaration_in(folder)) != Declaration():
                return found
    return None
