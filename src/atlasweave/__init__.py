"""Multi-atlas segmentation of 3D CT and MR scans.

>>> import atlasweave
>>> library = atlasweave.build("dataset", "library")  # doctest: +SKIP
>>> atlasweave.segment(library, "scans", "results")  # doctest: +SKIP
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

# Imported on first use, so that the command line starts at once.
_HOMES = {
    "api.libraries": ("add", "build", "check", "info", "remove"),
    "api.matching": ("match",),
    "api.segmenting": ("segment",),
    "api.results": ("Segmentation", "Segmentations", "SomeScansFailed"),
    "api.studies": ("crossval", "demo", "evaluate"),
    "runtime.errors": ("InputError",),
}

if TYPE_CHECKING:
    from atlasweave.api.libraries import add as add
    from atlasweave.api.libraries import build as build
    from atlasweave.api.libraries import check as check
    from atlasweave.api.libraries import info as info
    from atlasweave.api.libraries import remove as remove
    from atlasweave.api.matching import match as match
    from atlasweave.api.results import Segmentation as Segmentation
    from atlasweave.api.results import Segmentations as Segmentations
    from atlasweave.api.results import SomeScansFailed as SomeScansFailed
    from atlasweave.api.segmenting import segment as segment
    from atlasweave.api.studies import crossval as crossval
    from atlasweave.api.studies import demo as demo
    from atlasweave.api.studies import evaluate as evaluate
    from atlasweave.runtime.errors import InputError as InputError
else:
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
