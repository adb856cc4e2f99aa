"""A series' frames, sorted into one stack for each time point, echo or kind of image."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset

from atlasweave.formats.dicom.files import (
    PARALLEL,
    File,
    Frame,
    frame_value,
    frames_of,
    image_type,
)
from atlasweave.formats.files import Refusal
from atlasweave.image.grid import transform_points

_SAME_POSITION_MM = 0.005
_ONE_ACQUISITION = "Keep only one acquisition in the folder"
_COMPONENTS = {"P": 1, "PHASE": 1, "R": 2, "REAL": 2, "I": 3, "IMAGINARY": 3}
"""Magnitude is 0. GE numbers them in the same way, in a private tag."""
_NUMBERING = ("TemporalPositionIdentifier", "EchoNumbers", "TriggerTime", "InstanceNumber")
_ACQUISITION = (
    ("FrameContentSequence", "TemporalPositionIndex"),
    ("", "TemporalPositionIdentifier"),
    ("", "EchoNumbers"),
    ("", "EchoTime"),
    ("MREchoSequence", "EffectiveEchoTime"),
    ("", "TriggerTime"),
    ("CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime"),
    ("", "InversionTime"),
    ("MRDiffusionSequence", "DiffusionBValue"),
    ("", "DiffusionGradientOrientation"),
    ("", "AcquisitionNumber"),
)
"""What tells images of one position apart, each with its functional group in enhanced files."""


@dataclass(frozen=True, eq=False)
class _Image:
    frame: Frame
    component: int
    key: tuple
    """Sorts the images of every position alike."""
    numbering: list[tuple[float, ...]]


def sorted_stacks(path: Path, files: list[File]) -> list[list[Frame]]:
    """Stacks of frames in order of position. File names and the order of storage play no part."""
    unique: dict[tuple, _Image] = {}
    for file, header in files:
        if header.get("SamplesPerPixel", 1) != 1:
            raise Refusal(file, "holds colours", "Export the original grey-value series")
        for frame in frames_of(file, header):
            identity = header.get("SOPInstanceUID") or file, frame.index, frame.affine.tobytes()
            unique.setdefault(identity, _described(frame, header))  # a file that was copied twice
    positions = _by_position(path, sorted(unique.values(), key=lambda image: image.key))
    if len({len(images) for images in positions}) > 1:
        problem = "some positions have more slices than others"
        raise Refusal(path, f"{problem}, such as {_two(max(positions, key=len))}", _ONE_ACQUISITION)
    for images in positions:
        if len({image.key for image in images}) < len(images):
            problem = f"no tag tells apart slices at one position, such as {_two(images)}"
            raise Refusal(path, problem, _ONE_ACQUISITION)
    stacks = list(zip(*positions, strict=True))
    if any(len({image.component for image in stack}) > 1 for stack in stacks):
        problem = "has magnitude, phase, real or imaginary images at only some of its positions"
        raise Refusal(path, problem, "Export the whole series again")
    # The scanner's own numbering orders the stacks, where all positions agree on it.
    orders = {
        tuple(sorted(range(len(images)), key=lambda n: images[n].numbering)) for images in positions
    }
    order = orders.pop() if len(orders) == 1 else range(len(stacks))
    return [[image.frame for image in stacks[n]] for n in order]


def _described(frame: Frame, header: Dataset) -> _Image:
    def value(group: str, keyword: str) -> Any:
        return frame_value(header, frame.index, group, keyword)

    types = [
        *image_type(header)[2:],
        *np.ravel(value("MRImageFrameTypeSequence", "FrameType") or []).tolist(),
        value("MRImageFrameTypeSequence", "ComplexImageComponent") or "",
    ]
    component = _ge_component(header) or max(_COMPONENTS.get(word, 0) for word in types)
    key = (
        _numbers(value("FrameContentSequence", "DimensionIndexValues")),
        component,
        *(_numbers(value(*place)) for place in _ACQUISITION),
        tuple(types),
        *(str(header.get(keyword) or "") for keyword in ("AcquisitionDate", "AcquisitionTime")),
        _numbers(header.get("InstanceNumber")),
        _numbers(header.get("ConcatenationFrameOffsetNumber")),
        frame.index,
    )
    return _Image(frame, component, key, [_numbers(header.get(word)) for word in _NUMBERING])


def _ge_component(header: Dataset) -> int:
    if "GEMS_PARM_01" not in header.private_creators(0x0043):
        return 0
    block = header.private_block(0x0043, "GEMS_PARM_01")
    return int(block[0x2F].value or 0) if 0x2F in block and block[0x2F].VR == "SS" else 0


def _numbers(value: Any) -> tuple[float, ...]:
    return tuple(np.ravel(value or 0).astype(float).tolist())


def _by_position(path: Path, images: list[_Image]) -> list[list[_Image]]:
    """Group parallel frames along their normal, keeping their order within a group."""
    first, *_ = frames = [image.frame for image in images]
    to_first = np.linalg.inv(first.affine)
    for frame in frames:
        turn = (to_first @ frame.affine)[:2, :2] - np.eye(2)
        parallel = np.allclose(frame.affine[:3, 2], first.affine[:3, 2], atol=PARALLEL)
        if frame.shape != first.shape or np.abs(turn).max() > PARALLEL or not parallel:
            problem = f"{frame.path.name} and {first.path.name} differ in size, spacing or angle"
            raise Refusal(path, problem, "Keep only one stack of parallel slices in the folder")
    depths = transform_points(to_first, [frame.affine[:3, 3] for frame in frames])[:, 2]
    order = np.argsort(depths, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(depths[order]) > _SAME_POSITION_MM) + 1)
    return [[images[n] for n in np.sort(group)] for group in groups]


def _two(images: list[_Image]) -> str:
    return " and ".join(image.frame.path.name for image in images[:2])
