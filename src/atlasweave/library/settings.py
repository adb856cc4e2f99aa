"""What `build` derives from the atlases."""

from dataclasses import dataclass

from atlasweave.image.bias import STRONG, WEAK, without_bias
from atlasweave.image.intensity import Window, own_window, soft_tissue_bytes, to_bytes
from atlasweave.image.volumes import ByteImage, Scan


@dataclass(frozen=True)
class Settings:
    """Values are rounded coarsely, so that similar sets of atlases share their per-atlas work."""

    hounsfield_window: Window | None
    """The window of every scan, for CT. Other scans are each windowed by their own values."""
    region_mm: float
    """The side of a cube as large as the typical box around an atlas's labels."""
    coarse_mm: float
    """The voxel size at which forests look at whole scans."""
    medium_mm: float
    """The voxel size at which the labelled region is aligned."""
    fine_mm: float
    """The voxel size at which boundaries are drawn."""
    seed: int = 0
    surroundings_mm: float = 0.0
    """What is added to the side of a region that is too small a part of its scans to be found."""

    @property
    def context_mm(self) -> float:
        """The side of what is searched for and aligned: the region with its surroundings."""
        return self.region_mm + self.surroundings_mm

    def windowed(self, scan: Scan, *, evenly: bool = False, soft_tissue: bool = False) -> ByteImage:
        """The scan as bytes. Crop it first, to window a region by its own values.

        MR loses any strong shading, and with `evenly` a weak one too. With `soft_tissue`, CT keeps
        its contrast there however much bone and air the window holds.
        """
        if self.hounsfield_window:
            return (soft_tissue_bytes if soft_tissue else to_bytes)(scan, self.hounsfield_window)
        even = without_bias(scan, WEAK if evenly else STRONG)
        return to_bytes(even, own_window(even.voxels))
