"""What the structures of the pairs are called, and which of them are scored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from atlasweave.evaluation.pairing import Pair, path_of
from atlasweave.formats.bids.label_names import described_structures
from atlasweave.formats.datasets.structure_lists import (
    Declaration,
    first_declaration,
    read_declaration,
)
from atlasweave.formats.files import Refusal, ending_of, is_dicom
from atlasweave.formats.labels.numbering import in_numbering_of
from atlasweave.formats.labels.reading import NamedLabels, named_structures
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
    pairs: Sequence[Pair],
    names: Path | Sequence[Structure] | None,
    truth: Source,
    choice: Sequence[str],
) -> tuple[Naming, list[Pair], list[str]]:
    """The names that are given, or else beside the labels; then those inside the labels.

    Also returns the pairs, with predictions that read in the truth's numbering, and warnings.
    """
    own, notes = _beside_prediction(pairs[0])
    if isinstance(pairs[0].predicted, NamedLabels):
        own = Declaration(pairs[0].predicted.structures)
        pairs = [replace(pair, predicted=pair.predicted.source) for pair in pairs]
    declared, more = (_read_names(names), []) if names else _beside_truth(pairs, truth)
    declared, results = own if declared == Declaration() else declared, own.structures
    sides = [_named(pair.predicted) for pair in pairs], [_named(pair.truth) for pair in pairs]
    # A truth that names its structures can take the prediction's ids.
    keys, by_key = namesakes_among(results, declared.structures, *sides[1])
    is_shared = any(
        keys[s.name] in by_key for side in (declared.structures, *sides[1]) for s in side
    )
    first = results if all(sides[1]) and is_shared and not names else ()
    listed = declared.merged([], first)
    _require_link(pairs, sides, listed)
    notes += more
    if not listed and any(
        bool(first) != bool(second) for first, second in zip(*sides, strict=True)
    ):
        notes.append("Matched by id, as only one side names its structures. See --names.")
    pairs = list(pairs)
    for n, pair in enumerate(pairs):
        if not sides[0][n]:
            source, remarks = in_numbering_of(listed, pair.predicted, results)
            pairs[n], sides[0][n] = replace(pair, predicted=source), _named(source)
            notes += remarks
    known, predicted = (declared.merged(files, first) for files in (sides[0] + sides[1], sides[0]))
    chosen = None
    if choice:
        chosen = require_chosen(path_of(truth) or "the truth", known, choice)
    elif declared.choice:
        chosen, _ = chosen_among(known, declared.choice)
    expected = {structure.name for structure in predicted}
    naming = Naming(
        known,
        results if any(structure.overlap_values for structure in results) else known,
        None if chosen is None else frozenset(structure.id for structure in chosen),
        tuple(s for s in known if s.name not in expected and declared.is_complete and not chosen),
    )
    return naming, pairs, list(dict.fromkeys(notes))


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


def _read_names(names: Path | Sequence[Structure]) -> Declaration:
    if not isinstance(names, Path):
        return Declaration(tuple(names))
    is_json = names.suffix.lower() == ".json"
    found = read_declaration(names) if is_json else Declaration(read_itksnap_labels(names))
    if found == Declaration():
        raise Refusal(names, "names no structures", "Give a dataset.json or an ITK-SNAP label file")
    return found


def _beside_truth(pairs: Sequence[Pair], given: Source) -> tuple[Declaration, list[str]]:
    paths = [path for pair in pairs if (path := path_of(pair.truth))]
    folders = [*paths[0].absolute().parents[:2]] if paths else []
    if (top := path_of(given)) and top.is_dir():  # an export's files may lie at any depth
        folders += [top, top.absolute().parent]
    return first_declaration(folders, described_structures(paths))


def _beside_prediction(pair: Pair) -> tuple[Declaration, list[str]]:
    """`segment` puts further formats one folder below its list of labels."""
    if not (path := path_of(pair.predicted)):
        return Declaration(), []
    is_further = is_dicom(path) or path.is_dir() or path.parent.name.endswith("nrrd")
    return first_declaration(path.absolute().parents[: 2 if is_further else 1])
