"""What `segment` returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
lazy import nibabel

from atlasweave.formats.files import listed, portable
from atlasweave.formats.structures.choice import chosen_among
from atlasweave.image.volumes import Structure
from atlasweave.results.records import ScanRecord
from atlasweave.results.tables import Row, long_table, wide_table
from atlasweave.results.time_series import VolumeCurve, volume_curves
from atlasweave.runtime.errors import InputError
from atlasweave.workflows.job import Result
lazy from atlasweave.formats.readers.itk import itk_image
lazy from atlasweave.report.notebook import cohort_html, scan_html


@dataclass(frozen=True, eq=False)
class Segmentation:
    """One scan's result. Voxels that were written to a folder are read on each access."""

    _result: Result

    @property
    def record(self) -> ScanRecord:
        """Volumes, mean intensities, confidences, doubts and the atlases used."""
        return self._result.record

    @property
    def status(self) -> str:
        """One of `labelled`, `up to date`, `accepted`, `corrected` and `refined`."""
        return self._result.status

    @property
    def path(self) -> Path | None:
        return self._result.path

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def labels(self) -> np.ndarray:
        """The atlases' label ids, indexed like the scan's file, nibabel image or array."""
        return self._result.labels().voxels

    @property
    def affine(self) -> np.ndarray:
        """Takes an index of `labels` to RAS mm."""
        return self._result.labels().grid.affine

    def mask(self, structure: str | int) -> np.ndarray:
        """Which voxels of `labels` belong to a structure, given its name or id."""
        return self._structure(structure).mask_in(self.labels)

    def probability(self, label: str | int) -> np.ndarray:
        """A structure's probability at each voxel of `labels`, given its name or id."""
        if self._result.probability is None:
            raise InputError(f"{self.name} has no probabilities. Pass probabilities=True.")
        return self._result.probability(self._structure(label).id)

    def _structure(self, name: str | int) -> Structure:
        known = [measurement.structure for measurement in self.record.structures]
        chosen, _ = chosen_among(known, [name if isinstance(name, str) else f"label_{name}"])
        if not (found := [each for each in chosen if each in known]):
            choices = listed([f"{each.id} ({each.name})" for each in known], 40)
            raise InputError(f"There is no label {name}. {self.name} has {choices}.")
        return found[0]

    @property
    def curves(self) -> dict[str, VolumeCurve]:
        """For a time series, each structure's volumes by frame, by its name."""
        return {curve.name: curve for curve in volume_curves(self.record)}

    def table(self) -> list[Row]:
        """Its rows of `volumes.csv`, as `pandas.DataFrame` takes them."""
        return long_table([self.record])

    def _repr_html_(self) -> str:
        picture = self._result.picture
        if isinstance(picture, Path):
            picture = picture.read_bytes() if picture.is_file() else b""
        return scan_html(self.record, picture)

    def to_nibabel(self) -> Any:
        labels = self._result.labels()
        return nibabel.Nifti1Image(labels.voxels, labels.grid.affine)

    def to_simpleitk(self) -> Any:
        labels = self._result.labels()
        return itk_image(labels.voxels, labels.grid)


@dataclass(frozen=True, eq=False)
class Segmentations:
    """A run's results in the scans' order. Index it by position or by name."""

    results: tuple[Segmentation, ...]
    failures: Mapping[str, str] = field(default_factory=dict)
    """Why each scan failed, by name. One that lacks only a further format has a result too."""
    notes: tuple[str, ...] = ()
    """Warnings about the run as a whole."""

    def __len__(self) -> int:
        return len(self.results)

    def __iter__(self) -> Iterator[Segmentation]:
        return iter(self.results)

    def __contains__(self, item: object) -> bool:
        if isinstance(item, str):
            return any(portable(result.name) == portable(item) for result in self.results)
        return item in self.results

    def __getitem__(self, key: int | str) -> Segmentation:
        if isinstance(key, str):
            return {portable(result.name): result for result in self.results}[portable(key)]
        return self.results[key]

    def table(self, *, wide: bool = False) -> list[Row]:
        """The rows of `volumes.csv` or `volumes-wide.csv`, as `pandas.DataFrame` takes them."""
        return (wide_table if wide else long_table)([result.record for result in self.results])

    def _repr_html_(self) -> str:
        if len(self.results) == 1:
            return self.results[0]._repr_html_()
        return cohort_html([result.record for result in self.results])


class SomeScansFailed(InputError):
    """Raised when the run is over. `results` holds the scans that succeeded."""

    def __init__(self, results: Segmentations) -> None:
        super().__init__(results)
        self.results = results

    def __str__(self) -> str:
        return "\n".join(self.results.failures.values())
