"""Mirror images of atlases. They are views of the stored atlases, and are never stored."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from atlasweave.image.axis_order import AxisOrder
from atlasweave.library.atlas import Atlas
from atlasweave.runtime.errors import InputError

MARK = " (mirrored)"

_LEFT_TO_RIGHT = AxisOrder(flipped=(2,))


def with_mirror_images(
    atlases: Sequence[Atlas], exchanged: Mapping[int, int] | None
) -> tuple[Atlas, ...]:
    """Atlases that lie alike, and then their mirror images, unless `exchanged` is None."""
    if exchanged is None:
        return tuple(atlases)
    if taken := {atlas.name + MARK for atlas in atlases} & {atlas.name for atlas in atlases}:
        raise InputError(f"'{min(taken)}' is the name of a mirror image. Choose another name.")
    return *atlases, *(_mirrored(atlas, exchanged) for atlas in atlases)


def unmirrored(atlases: Iterable[Atlas]) -> tuple[Atlas, ...]:
    return tuple(atlas for atlas in atlases if atlas.exchanged is None)


def exchanged_in(atlases: Iterable[Atlas]) -> dict[int, int] | None:
    """The label values that the mirror images exchange. None if there are no mirror images."""
    return next((dict(a.exchanged) for a in atlases if a.exchanged is not None), None)


def _mirrored(atlas: Atlas, exchanged: Mapping[int, int]) -> Atlas:
    order = atlas.axis_order.then(_LEFT_TO_RIGHT)
    return replace(atlas, name=atlas.name + MARK, axis_order=order, exchanged=exchanged)
