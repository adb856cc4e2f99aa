"""DICOM pixels. A codec only restores the stored integers, so it cannot change their meaning."""

import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import pixel_array
lazy import SimpleITK as sitk

from atlasweave.formats.dicom.files import KIND, Frame, frame_value, read_header
from atlasweave.formats.files import Refusal, is_utf8, reading

_DEFLATED_FRAMES = "1.2.840.10008.1.2.8.1"
_GDCM_SYNTAXES = (
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *uid.JPEG2000TransferSyntaxes,
)
_RLE_HEADER_BYTES = 64
_AIR_HU = (-1024, -900)


class PixelFile:
    """One file's frames, each decoded when it is asked for and indexed [column, row]."""

    def __init__(self, path: Path) -> None:
        self._path, self._header = path, read_header(path, with_pixels=True)

    def stored(self, index: int) -> np.ndarray:
        """The numbers in the file, before any rescaling."""
        header = self._header
        syntax = header.file_meta.TransferSyntaxUID
        compressed = "PixelData" in header and header["PixelData"].is_undefined_length
        if syntax in _GDCM_SYNTAXES and compressed:
            return _in_stored_bits(_gdcm_decoded(self._streams[index], header), header).T
        if header.BitsAllocated == 1 and not compressed:
            # Frames follow each other with no padding.
            return _unpacked(header.PixelData, header, index * header.Rows * header.Columns).T
        if header.BitsAllocated == 1 and syntax == _DEFLATED_FRAMES:
            return _unpacked(zlib.decompress(self._streams[index], -zlib.MAX_WBITS), header).T
        if header.BitsAllocated == 1 and syntax == uid.RLELossless:
            data = _run_length_decoded(self._streams[index][_RLE_HEADER_BYTES:])
            if len(data) >= (size := header.Rows * header.Columns):  # some spend a byte on a bit
                data = np.packbits(np.frombuffer(data, np.uint8, size), bitorder="little").tobytes()
            return _unpacked(data, header).T
        if compressed and syntax != uid.RLELossless:
            problem = f"has a compression that cannot be read ({syntax.name})"
            raise Refusal(self._path, problem, "Export it uncompressed")
        return pixel_array(header, index=index).T

    def values(self, index: int) -> np.ndarray:
        """Rescaled values, with NaN for padding. MONOCHROME1 concerns only their display."""
        stored, header = self.stored(index), self._header
        slope, intercept = (
            frame_value(header, index, "PixelValueTransformationSequence", keyword)
            for keyword in ("RescaleSlope", "RescaleIntercept")
        )
        values = stored * float(slope or 1) + float(intercept or 0)
        if (limits := _padding_limits(header)).size:
            # Some scanners pad with the value of air, which measured voxels have too.
            low, high = _AIR_HU if header.get("Modality") == "CT" else (0, 0)
            air = (low <= values) & (values <= high)
            values[(limits.min() <= stored) & (stored <= limits.max()) & ~air] = np.nan
        return values

    @cached_property
    def _streams(self) -> list[bytes]:
        count = int(self._header.get("NumberOfFrames") or 1)
        return list(generate_frames(self._header.PixelData, number_of_frames=count))


def frame_values(frames: Iterable[Frame]) -> Iterator[np.ndarray]:
    """Each frame's true values, indexed [column, row]."""
    for path, run in groupby(frames, lambda frame: frame.path):
        with reading(path, KIND):
            file = PixelFile(path)
            yield from (file.values(frame.index) for frame in run)


def _padding_limits(header: Dataset) -> np.ndarray:
    """The stored values that bound the padding: none, one or two."""
    values = [header.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    limits = np.array([value for value in values if isinstance(value, int)], int)
    # Writers confuse the two types that these tags can have, and give 63536 for -2000.
    return limits.astype(np.int16 if header.get("PixelRepresentation") else np.uint16)


def _gdcm_decoded(stream: bytes, header: Dataset) -> np.ndarray:
    """ITK reads only files, and rescales or inverts by their tags: give it one without any."""
    bare = Dataset()
    bare.file_meta = FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = header.file_meta.TransferSyntaxUID
    bare.SOPClassUID, bare.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "2.25.1"
    bare.Rows, bare.Columns, bare.SamplesPerPixel = header.Rows, header.Columns, 1
    bare.PhotometricInterpretation = "MONOCHROME2"
    bare.PixelRepresentation = header.PixelRepresentation
    bare.BitsAllocated = max(header.BitsAllocated, 8)
    bare.BitsStored = max(header.BitsStored, 8)
    bare.HighBit = bare.BitsStored - 1
    bare.PixelData = encapsulate([stream])
    try:
        with TemporaryDirectory() as folder:
            if not is_utf8(folder):
                problem = "is compressed, and the temporary folder's name is not UTF-8"
                raise Refusal(header.filename, problem, "Set TMPDIR to another folder")
            bare.save_as(path := Path(folder, "frame.dcm"), enforce_file_format=True)
            image = sitk.ReadImage(path, imageIO="GDCMImageIO")
    except OSError:
        problem = "is compressed, and there is no temporary folder with room to decode it"
        raise Refusal(header.filename, problem, "Set TMPDIR to a writable folder") from None
    return sitk.GetArrayFromImage(image).reshape(header.Rows, header.Columns)


def _in_stored_bits(pixels: np.ndarray, header: Dataset) -> np.ndarray:
    """Drop the unused bits and extend the sign, as pydicom does for uncompressed pixels."""
    size = max(header.BitsAllocated // 8, 1)
    unused = 8 * size - header.BitsStored
    return pixels.astype(f"{'ui'[header.PixelRepresentation]}{size}") << unused >> unused


def _unpacked(data: bytes, header: Dataset, first_bit: int = 0) -> np.ndarray:
    size, (first, skipped) = header.Rows * header.Columns, divmod(first_bit, 8)
    packed = np.frombuffer(data, np.uint8)[first : first + size // 8 + 2]
    bits = np.unpackbits(packed, bitorder="little")[skipped : skipped + size]
    return bits.reshape(header.Rows, header.Columns)


def _run_length_decoded(segment: bytes) -> bytes:
    """DICOM PS3.5, G.3.2. pydicom's decoder refuses pixels of one bit."""
    runs, at = [], 0
    while at < len(segment):
        code, at = segment[at], at + 1
        if code < 128:
            runs.append(segment[at : at + code + 1])
            at += code + 1
        elif code > 128:
            runs.append(segment[at : at + 1] * (257 - code))
            at += 1
    return b"".join(runs)
