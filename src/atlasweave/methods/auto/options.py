"""The stages of `auto`, each of which can be switched off."""

from dataclasses import dataclass

from atlasweave.runtime.errors import InputError


@dataclass(frozen=True)
class AutoOptions:
    atlases: int = 16
    """How many of the best-fitting atlases vote."""
    deformable: bool = True
    patches: bool | None = None
    """Whether patches vote as well as regions. By default they do where atlases are very few."""
    fine_patches: bool = False
    """Search again on the fine grid, along the boundaries that the medium grid gave."""
    context_weight: float = 0.0
    """The weight of geodesic spatial context against appearance, from 0 to 1."""
    corrections: int = 2
    """The most rounds of the corrector that run."""
    revisit: bool = True
    """Align the atlases again around single structures, between the corrector's rounds."""
    unet: bool = True
    """Mix the U-Net's opinion into the corrector's."""
    clean_up: bool = True
    smoothness: float = 0.0
    """The strength of the graph cut."""

    def __post_init__(self) -> None:
        if self.atlases < 1:
            raise InputError(f"Option atlases of auto must be at least 1, not {self.atlases}.")
        if not 0 <= self.context_weight <= 1:
            raise InputError("Option context_weight of auto must lie between 0 and 1.")
        if self.corrections < 0 or self.smoothness < 0:
            raise InputError("Options corrections and smoothness of auto cannot be negative.")
