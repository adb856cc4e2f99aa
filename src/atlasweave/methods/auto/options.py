"""The stages of `auto`, each of which can be switched off."""

from dataclasses import dataclass

from atlasweave.runtime.errors import InputError


@dataclass(frozen=True)
class AutoOptions:
    atlases: int | None = None
    """How many of the best-fitting atlases vote. By default, as many as `build` chose."""
    deformable: bool = True
    patches: bool | None = None
    """Whether patches vote as well as regions. By default they do where atlases are very few."""
    fine_patches: bool = False
    """Search again on the fine grid, along the boundaries that the medium grid gave."""
    context_weight: float = 0.0
    """The weight of geodesic spatial context against appearance, from 0 to 1."""
    unet: bool = True
    """Let the U-Net redraw the vote."""
    corrector: bool = True
    """Let the corrector move the boundaries, in libraries that have one."""
    revisit: bool = True
    """Align the atlases again to a result that lies far from their vote."""
    clean_up: bool = True
    smoothness: float = 0.0
    """The strength of the graph cut."""

    def __post_init__(self) -> None:
        if self.atlases is not None and self.atlases < 1:
            raise InputError(f"Option atlases of auto must be at least 1, not {self.atlases}.")
        if not 0 <= self.context_weight <= 1:
            raise InputError("Option context_weight of auto must lie between 0 and 1.")
        if self.smoothness < 0:
            raise InputError("Option smoothness of auto cannot be negative.")
