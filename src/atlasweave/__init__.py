"""Multi-atlas segmentation of 3D CT and MR scans.

>>> import atlasweave
>>> library = atlasweave.build("dataset", "library")  # doctest: +SKIP
>>> atlasweave.segment(library, "scans", "results")  # doctest: +SKIP
"""

lazy from atlasweave.api.libraries import add, build, check, info, remove, rename
lazy from atlasweave.api.matching import match
lazy from atlasweave.api.refining import refine
lazy from atlasweave.api.results import Segmentation, Segmentations, SomeScansFailed
lazy from atlasweave.api.segmenting import segment
lazy from atlasweave.api.studies import crossval, demo, evaluate
lazy from atlasweave.reviewing.server import ReviewServer, review
lazy from atlasweave.runtime.errors import InputError

__version__ = "0.5.0"
__all__ = [
    "InputError",
    "ReviewServer",
    "Segmentation",
    "Segmentations",
    "SomeScansFailed",
    "add",
    "build",
    "check",
    "crossval",
    "demo",
    "evaluate",
    "info",
    "match",
    "refine",
    "remove",
    "rename",
    "review",
    "segment",
]
