"""Correspondences between two scans."""

from collections.abc import Mapping

from atlasweave.api.common import PathLike, Progress, as_source, checked_seed, read_options, working
from atlasweave.formats.scans import Source
from atlasweave.matching.match import Match
from atlasweave.matching.options import PRESETS
from atlasweave.methods.registry import DEFAULT_PRESET, choose_options
from atlasweave.workflows.match import match as match_files


def match(
    source: Source,
    target: Source,
    output: PathLike | None = None,
    *,
    labels: Source | None = None,
    landmarks: PathLike | None = None,
    preset: str = DEFAULT_PRESET,
    options: Mapping[str, object] | None = None,
    overwrite: bool = False,
    channel: int | None = None,
    series: str | None = None,
    same_grid: bool = False,
    seed: int = 0,
    threads: int | None = None,
    progress: Progress = False,
) -> Match:
    """Match two unlabelled scans. The result maps target points to source points, as ITK does.

    Parameters
    ----------
    output
        A folder for the transforms, the warped source, the matches and a picture.
    labels, landmarks
        The source's, to carry across. Labels also bound the region that is aligned.
    preset, options
        Named settings, and changes to single fields of those.
    """
    chosen = choose_options("match", PRESETS, preset, options or {})
    with working(threads, None, progress):
        return match_files(
            as_source(source),
            as_source(target),
            as_source(output),
            labels=as_source(labels),
            landmarks=as_source(landmarks),
            options=chosen,
            read=read_options(channel, series, same_grid),
            seed=checked_seed(seed),
            overwrite=overwrite,
        )
