"""Where each atlas lies in a scan, from the votes of the atlases' supervoxel forests.

The atlases' labels put them in a common frame, where their votes can be pooled. A few of them find
that frame in the scan. Then a shortlist votes, near the labelled region and in the right pose.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from atlasweave.alignment.affine import Pairs
from atlasweave.alignment.moments import common_frame, stack_regularisation
from atlasweave.image.axis_order import AxisOrder
from atlasweave.image.grid import transform_points
from atlasweave.image.target import Target
from atlasweave.library.atlas import Arrays, Atlas
from atlasweave.library.library import Library
from atlasweave.library.settings import Settings
from atlasweave.localisation.atlas_summary import histogram_of, summary_of
from atlasweave.localisation.pose_search import CandidatePose, search_poses
from atlasweave.localisation.poses import slice_axes
from atlasweave.localisation.voting import (
    Encoding,
    Scale,
    TargetSupervoxels,
    coarse_scan,
    encode,
    focus_of,
)
from atlasweave.runtime.threads import thread_map

_SEARCHING_ATLASES = 6
_SHORTLIST = 12
_MOST_CONTENDERS = 5
_CONTENDING_SHARE = 0.5
"""Of the best candidate's support."""
_SYMMETRIC_SHARE = 0.7
_APART = 0.25
"""Of the context's size. Deformable alignment bridges less."""


@dataclass(frozen=True, eq=False)
class Location:
    affines: dict[str, np.ndarray]
    """For every atlas, from the target's canonical mm to its own, best over the labelled region."""
    fits: dict[str, float]
    """Each atlas's correlation with the scan over that region, from -1 to 1."""
    agreement: float
    """The share of the votes for the labelled region that agree on where it is, beyond chance."""
    order: AxisOrder
    """What brings the scan's axes nearest to the atlases'."""

    def turned(self) -> Location:
        """In the scan's frame once that has been turned by `order`."""
        affines = {name: affine @ self.order.affine.T for name, affine in self.affines.items()}
        return replace(self, affines=affines, order=AxisOrder())


def prepare(library: Library, atlas: Atlas) -> None:
    """Train an atlas's forest, unless it is stored already."""
    _encoding(atlas, library.settings)
    summary_of(atlas, library.settings)


def locate(library: Library, target: Target) -> Location:
    """Find every atlas in a scan, with no initial alignment."""
    search = Search(library, target)
    return search.settle(search.candidates[0])


class Search:
    """The places where the most similar atlases see the common frame in one scan."""

    def __init__(self, library: Library, target: Target) -> None:
        atlases, settings = library.atlases, library.settings
        scale = Scale.of(settings)
        self._library, self._to_common = library, _common_frame(atlases, settings)
        self._summaries = [summary_of(atlas, settings) for atlas in atlases]
        self._target = TargetSupervoxels.of(
            coarse_scan(target.scan, settings, scale.voxel_mm), scale
        )
        histograms = np.array([summary.histogram for summary in self._summaries])
        similar = _best(histograms @ histogram_of(self._target.scan), _SEARCHING_ATLASES)
        self._probes_mm = np.concatenate(
            [transform_points(self._to_common[n], self._summaries[n].probes_mm) for n in similar]
        )
        spacing_mm = np.median([atlas.orientation.grid.spacing_mm for atlas in atlases], axis=0)
        axes = slice_axes(spacing_mm, target.scan.grid.spacing_mm)
        sources = thread_map(self._source, similar)
        self.candidates = search_poses(self._target, sources, target.orientation.tilt, axes)

    def contenders(self) -> list[CandidatePose]:
        """The best candidate, and those in other places or poses that the votes leave possible."""
        apart_mm, (best, *others) = _APART * self._library.settings.context_mm, self.candidates
        kept = [best]
        for found in others:
            gaps = (transform_points(found.affine - old.affine, self._probes_mm) for old in kept)
            is_new = all(np.linalg.norm(gap, axis=1).mean() > apart_mm for gap in gaps)
            if is_new and found.support > _CONTENDING_SHARE * best.support:
                kept.append(found)
        kept = kept[:_MOST_CONTENDERS]
        # Where the votes are unclear, a poor pose nearby must not crowd out the header's.
        by_header = next(c for c in self.candidates if np.array_equal(c.pose, np.eye(3)))
        return [*kept, by_header] if len(kept) > 1 and by_header not in kept else kept

    def mirror_image(self) -> CandidatePose | None:
        """If the anatomy is so symmetric that the votes cannot tell it from its mirror image."""
        best = self.candidates[0]
        mirrored = (found for found in self.candidates if not found.prior)
        return next((c for c in mirrored if c.agreement > _SYMMETRIC_SHARE * best.agreement), None)

    def settle(self, candidate: CandidatePose) -> Location:
        """Let the shortlist vote around a candidate."""
        target, atlases, pose = self._target, self._library.atlases, candidate.affine[:3, :3]
        near = target.near(transform_points(candidate.affine, self._probes_mm))
        shortlist = _best(self._correlations(candidate.affine), _SHORTLIST)
        voters = 4 if len(shortlist) > _SEARCHING_ATLASES else 16
        votes = thread_map(
            lambda n: target.pairs(self._source(n), pose, near, voters=voters, keep=4), shortlist
        )
        pooled = Pairs.pooled(votes)
        consensus = target.fit(pooled, candidate.affine, [3, 2.5, 2, 2, 2], regularisation=0.15)

        affines = np.tile(consensus, (len(atlases), 1, 1))
        for n, pairs in zip(shortlist, votes, strict=True):
            # One atlas's votes are about as good a guide as its labels' place in the common frame.
            affines[n] = (consensus + target.fit(pairs, consensus, [2, 2], regularisation=0.3)) / 2
        names = [atlas.name for atlas in atlases]
        return Location(
            dict(zip(names, np.linalg.inv(affines @ self._to_common), strict=True)),
            dict(zip(names, self._correlations(affines).tolist(), strict=True)),
            target.excess_agreement(pooled, consensus),
            AxisOrder.nearest(consensus[:3, :3]).inverse,
        )

    def _source(self, n: int) -> Encoding:
        return _encoding(self._library.atlases[n], self._library.settings).moved(self._to_common[n])

    def _correlations(self, affines: np.ndarray) -> np.ndarray:
        pairs = zip(self._summaries, affines @ self._to_common, strict=True)
        return np.array(
            [summary.correlation(self._target.scan, affine) for summary, affine in pairs]
        )


def _best(scores: np.ndarray, count: int) -> list[int]:
    return np.argsort(-scores, kind="stable")[:count].tolist()


@lru_cache(maxsize=2 * _SHORTLIST)
def _encoding(atlas: Atlas, settings: Settings) -> Encoding:
    scale = Scale.of(settings)

    def train() -> Arrays:
        scan = coarse_scan(atlas.scan(), settings, scale.voxel_mm)
        focus = focus_of(atlas.labels(), scan.grid, scale.focus_mm)
        return encode(scan, scale.supervoxels(scan), focus, scale, settings.seed).arrays()

    stored = atlas.derived("locator", (scale, settings.hounsfield_window, settings.seed), train)
    # Copied, so that the cache keeps no file open.
    return Encoding.from_arrays({name: array.copy() for name, array in stored.items()})


@lru_cache(maxsize=4)
def _common_frame(atlases: tuple[Atlas, ...], settings: Settings) -> np.ndarray:
    """The affine from each atlas to the library's mean anatomy."""
    moments = thread_map(lambda atlas: summary_of(atlas, settings).moments, atlases)
    # A small region's shape says little about the size and pose of its surroundings.
    firmness = 0.3 * (settings.context_mm / settings.region_mm) ** 2.5
    regularisation = np.median(
        [stack_regularisation(atlas.orientation.grid, firmness) for atlas in atlases], axis=0
    )
    return np.linalg.inv(common_frame(moments, regularisation=regularisation))
