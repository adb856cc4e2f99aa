"""Where each atlas lies in a scan, from the votes of the atlases' supervoxel forests.

The atlases' labels put them in a common frame, where their votes can be pooled. A few scouts find
that frame in the scan. Then a shortlist votes, near the labelled region and in the right pose.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from atlasweave.alignment.affine import Pairs
from atlasweave.alignment.moments import common_frame, stack_stiffness
from atlasweave.image.grid import transform_points
from atlasweave.library.atlas import Arrays, Atlas
from atlasweave.library.library import Library
from atlasweave.library.settings import Settings
from atlasweave.pipeline.scouting import likely_poses, scout
from atlasweave.pipeline.sketch import histogram_of, sketch_of
from atlasweave.pipeline.task import Target
from atlasweave.pipeline.voting import Ballot, Encoding, Scale, coarse_scan, encode, focus_of
from atlasweave.runtime.threads import thread_map

_SCOUTS = 6
_SHORTLIST = 12


@dataclass(frozen=True, eq=False)
class Location:
    affines: dict[str, np.ndarray]
    """For every atlas, from the target's upright mm to its own, best over the labelled region."""
    fits: dict[str, float]
    """Each atlas's correlation with the scan over that region, from -1 to 1."""
    agreement: float
    """The share of the votes for the labelled region that agree on where it is, beyond chance."""


def prepare(library: Library, atlas: Atlas) -> None:
    """Train an atlas's forest, unless it is stored already."""
    _encoding(atlas, library.settings)
    sketch_of(atlas, library.settings)


def locate(library: Library, target: Target) -> Location:
    """Find every atlas in a scan, with no initial alignment."""
    atlases, settings = library.atlases, library.settings
    scale = Scale.of(settings)
    to_common = _common_frame(atlases, settings)
    sketches = [sketch_of(atlas, settings) for atlas in atlases]
    ballot = Ballot.of(coarse_scan(target.scan, settings, scale.voxel_mm), scale)

    def best(scores: np.ndarray, count: int) -> list[int]:
        return np.argsort(-scores, kind="stable")[:count].tolist()

    def source(n: int) -> Encoding:
        return _encoding(atlases[n], settings).moved(to_common[n])

    def correlations(affines: np.ndarray) -> np.ndarray:
        pairs = zip(sketches, affines @ to_common, strict=True)
        return np.array([sketch.correlation(ballot.scan, affine) for sketch, affine in pairs])

    histograms = np.array([sketch.histogram for sketch in sketches])
    scouts = best(histograms @ histogram_of(ballot.scan), _SCOUTS)
    consensus = scout(ballot, thread_map(source, scouts), likely_poses(target.upright.tilt))

    region = [transform_points(consensus @ to_common[n], sketches[n].probes_mm) for n in scouts]
    near = ballot.near(np.concatenate(region))
    shortlist = best(correlations(consensus), _SHORTLIST)
    voters = 4 if len(shortlist) > _SCOUTS else 16
    votes = thread_map(
        lambda n: ballot.pairs(source(n), consensus[:3, :3], near, voters=voters, keep=4), shortlist
    )
    pooled = Pairs.pooled(votes)
    consensus = ballot.fit(pooled, consensus, [3, 2.5, 2, 2, 2], stiffness=0.15)

    affines = np.tile(consensus, (len(atlases), 1, 1))
    for n, own in zip(shortlist, votes, strict=True):
        # One atlas's votes are about as good a guide as its labels' place in the common frame.
        affines[n] = (consensus + ballot.fit(own, consensus, [2, 2], stiffness=0.3)) / 2
    names = [atlas.name for atlas in atlases]
    return Location(
        dict(zip(names, np.linalg.inv(affines @ to_common), strict=True)),
        dict(zip(names, correlations(affines).tolist(), strict=True)),
        ballot.excess_agreement(pooled, consensus),
    )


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
    moments = thread_map(lambda atlas: sketch_of(atlas, settings).moments, atlases)
    # A small region's shape says little about the size and pose of its surroundings.
    firmness = 0.3 * (settings.context_mm / settings.region_mm) ** 2.5
    stiffness = np.median([stack_stiffness(own.upright.grid, firmness) for own in atlases], axis=0)
    return np.linalg.inv(common_frame(moments, stiffness=stiffness))
