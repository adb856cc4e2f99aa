"""The U-Net, with what it takes to show it a scan."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from atlasweave.image.axis_order import AxisOrder
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.learning.inference import predict
from atlasweave.learning.inputs import NetworkInput, histogram_of
from atlasweave.learning.unet import UNet
from atlasweave.library.arrays import Arrays
from atlasweave.library.library import Library
from atlasweave.methods.auto.state import Voted


@dataclass(frozen=True, eq=False)
class Network:
    unet: UNet
    order: AxisOrder
    """Puts the atlases' thickest axis first."""
    histogram: np.ndarray
    """Of the structures' grey levels, which all CT scans share. Empty for other modalities."""

    @classmethod
    def untrained(cls, library: Library, cases: Sequence[Voted]) -> Network:
        spacing_mm = np.median([case.channels[0].grid.spacing_mm for case in cases], axis=0)
        axes = np.argsort(-spacing_mm.round(2), kind="stable")
        labels, seed = len(library.atlases[0].structure_ids), library.settings.seed
        unet = UNet.untrained(spacing_mm[axes], len(cases[0].channels), labels, seed)
        histogram = np.zeros(0)
        if library.settings.hounsfield_window:
            histogram = np.mean([histogram_of(case.channels[0], case.vote) for case in cases], 0)
        return cls(unet, AxisOrder(tuple(axes.tolist())), histogram)

    def arrays(self) -> Arrays:
        own = {"axes": self.order.axes, "histogram": self.histogram}
        return self.unet.arrays() | {name: np.array(value) for name, value in own.items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Network:
        weights = dict(arrays)
        order, histogram = AxisOrder(tuple(weights.pop("axes").tolist())), weights.pop("histogram")
        return cls(UNet.from_arrays(weights), order, histogram)

    def input_of(self, voted: Voted) -> NetworkInput:
        order, shared = self.order, [self.histogram] if self.histogram.size else []
        histograms = shared + [histogram_of(c, voted.vote) for c in voted.channels[len(shared) :]]
        channels = [order.volume(channel) for channel in voted.channels]
        return NetworkInput.of(channels, histograms, voted.vote.turned(order))

    def redrawn(self, voted: Voted) -> SoftLabels:
        return predict(self.input_of(voted), self.unet).turned(self.order.inverse)
