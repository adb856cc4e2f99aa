import sys
import zlib

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from formats.dicom_samples import LABELS, VOXELS, edit, item, save_enhanced, save_seg, series
from formats.samples import anatomy, assert_same, save_series
from pydicom import uid
from pydicom.encaps import encapsulate

from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import ReadOptions, read_scan
from atlasweave.runtime.errors import InputError

COMPRESSIONS = ["none", "RLE", "JPEG", "JPEG-LS", "JPEG2000"]
LARGER = anatomy(shape=(40, 36, 3))[0]


def compress(paths, compression, scratch):
    """Compress the stored bits, and leave every other tag as it is."""

    def by_gdcm(file):
        streams = []
        for plane in file.pixel_array.reshape(-1, file.Rows, file.Columns):
            sitk.WriteImage(sitk.GetImageFromArray(plane), scratch, True, compressor=compression)
            donor = pydicom.dcmread(scratch)
            streams += pydicom.encaps.generate_frames(donor.PixelData, number_of_frames=1)
        file.PixelData = encapsulate(streams)
        file.file_meta.TransferSyntaxUID = donor.file_meta.TransferSyntaxUID

    if syntax := {"RLE": uid.RLELossless, "JPEG-LS": uid.JPEGLSLossless}.get(compression):
        edit(paths, lambda file: file.compress(syntax))
    elif compression != "none":
        edit(paths, by_gdcm)


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("interpretation", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("signed", [False, True])
def test_compression_changes_no_value(tmp_path, compression, interpretation, signed):
    paths = save_series(tmp_path / "ct", LARGER)

    def store(file):
        pixels = file.pixel_array.astype(np.int16) - 1024 if signed else file.pixel_array
        file.set_pixel_data(pixels, interpretation, 12)
        file.RescaleSlope, file.RescaleIntercept = 0.5, 0 if signed else -512

    edit(paths, store)
    compress(paths, compression, tmp_path / "scratch.dcm")
    assert_same(read_scan(tmp_path / "ct").scan, LARGER / 2)


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_each_frame_keeps_its_own_rescaling(tmp_path, compression):
    path = save_enhanced(tmp_path / "mr.dcm", [LARGER, LARGER], slopes=[2, 0.25])
    compress([path], compression, tmp_path / "scratch.dcm")
    for channel, slope in enumerate([2, 0.25]):
        assert_same(read_scan(path, ReadOptions(channel=channel)).scan, LARGER * slope)


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_bits_beyond_the_stored_ones_are_dropped(tmp_path, compression):
    paths = save_series(tmp_path / "ct", LARGER + 2**14)
    compress(paths, compression, tmp_path / "scratch.dcm")
    edit(paths, lambda file: file.update({"BitsStored": 12, "HighBit": 11}))
    assert_same(read_scan(tmp_path / "ct").scan, LARGER)


def test_a_missing_temporary_folder_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    compress(save_series(tmp_path / "ct", LARGER), "JPEG-LS", None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(InputError, match=r"IM\d+: is compressed.*TMPDIR"):
        read_scan(tmp_path / "ct")


@pytest.mark.skipif(sys.platform != "linux", reason="needs any bytes in file names")
def test_a_temporary_folder_whose_name_is_not_utf8_is_refused(tmp_path, monkeypatch):
    compress(save_series(tmp_path / "ct", LARGER), "JPEG-LS", None)
    (folder := tmp_path / "caf\udce9").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    with pytest.raises(InputError, match=r"not UTF-8.*TMPDIR"):
        read_scan(tmp_path / "ct")


def test_old_files_without_a_preamble(tmp_path):
    def strip(file):
        file.preamble, file.file_meta = None, pydicom.dataset.FileMetaDataset()

    edit(save_series(tmp_path, VOXELS), strip)
    assert_same(read_scan(tmp_path).scan, VOXELS)


def test_an_unreadable_compression_is_named(tmp_path):
    def as_video(file):
        file.PixelData, file.file_meta.TransferSyntaxUID = encapsulate([b"00"]), uid.MPEG2MPML

    edit(save_series(tmp_path, VOXELS), as_video)
    with pytest.raises(InputError, match=r"compression that cannot be read \(MPEG2"):
        read_scan(tmp_path)


@pytest.mark.parametrize(
    ("modality", "intercept", "stored", "tags", "expected"),
    [
        ("CT", 0, [-8192], [("SS", -8192)], np.nan),
        ("CT", -1024, [-2000], [("US", 63536)], np.nan),
        ("CT", -1024, [-2000, -1700, -1500], [("SS", -1500), ("SS", -2000)], np.nan),
        ("MR", 0, [32767], [("SS", 32767)], np.nan),
        ("CT", -1024, [0], [("SS", 0)], -1024),
        ("MR", 0, [0], [("SS", 0)], 0),
    ],
)
def test_padding_is_outside_the_scan_unless_it_is_air(
    tmp_path, modality, intercept, stored, tags, expected
):
    def pad(file):
        pixels = file.pixel_array.astype(np.int16)
        pixels[0] = np.resize(stored, file.Columns)
        file.set_pixel_data(pixels, "MONOCHROME2", 16)
        for keyword, tag in zip(
            ("PixelPaddingValue", "PixelPaddingRangeLimit"), tags, strict=False
        ):
            file.add_new(keyword, *tag)

    edit(save_series(tmp_path, VOXELS, Modality=modality, RescaleIntercept=intercept), pad)
    voxels = VOXELS + 1024.0 + intercept
    voxels[:, 0] = expected
    loaded = read_scan(tmp_path)
    assert_same(loaded.scan, voxels)
    assert not loaded.notes


def run_length_encoded(data):
    """One RLE segment, through pydicom's encoder for bytes."""
    donor = item()
    donor.set_pixel_data(data.reshape(1, -1), "MONOCHROME2", 8)
    return pydicom.pixels.get_encoder(uid.RLELossless).encode(donor)


ONE_BIT = {
    "RLE of bits": lambda plane: run_length_encoded(np.packbits(plane, bitorder="little")),
    "RLE of bytes": run_length_encoded,
    "deflate": lambda plane: zlib.compress(np.packbits(plane, bitorder="little"), wbits=-15),
}


@pytest.mark.parametrize("encoding", ONE_BIT)
def test_a_compressed_one_bit_seg(tmp_path, encoding):
    like, sources = series(tmp_path, VOXELS[:11, :9])
    path = save_seg(tmp_path / "seg.dcm", sources, LABELS[:11, :9].T)
    file = pydicom.dcmread(path)
    file.PixelData = encapsulate([ONE_BIT[encoding](plane) for plane in file.pixel_array])
    file["PixelData"].is_undefined_length = True
    syntax = "1.2.840.10008.1.2.8.1" if encoding == "deflate" else uid.RLELossless
    file.file_meta.TransferSyntaxUID = syntax
    pydicom.dcmwrite(path, file, implicit_vr=False, little_endian=True, force_encoding=True)
    assert_same(read_labels(path, on=like).labels, LABELS[:11, :9])


@pytest.mark.parametrize("kind", ["FRACTIONAL", "LABELMAP"])
def test_a_compressed_seg_needs_no_plug_in_of_pydicom(tmp_path, kind, monkeypatch):
    like, sources = series(tmp_path)
    options = {"transfer_syntax_uid": uid.JPEGLSLossless}
    path = save_seg(tmp_path / "seg.dcm", sources, LABELS.T, kind, **options)
    monkeypatch.setattr(pydicom.pixels.get_decoder(uid.JPEGLSLossless), "_available", {})
    assert_same(read_labels(path, on=like).labels, LABELS)
