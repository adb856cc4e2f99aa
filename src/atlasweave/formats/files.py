"""File names, and refusals that name a file."""

import json
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from atlasweave.formats.archives import ZIP, ZipPath
from atlasweave.runtime.errors import InputError

NIBABEL_ENDINGS = (".nii.gz", ".nii", ".hdr.gz", ".hdr", ".img.gz", ".img", ".mgz", ".mgh")
NRRD_ENDINGS = (".seg.nrrd", ".nrrd", ".seg.nhdr", ".nhdr")
META_ENDINGS = (".mha", ".mhd")
MINC_ENDINGS = (".mnc.gz", ".mnc", ".mnc2")
TIFF_ENDINGS = (".ome.tiff", ".ome.tif", ".tiff", ".tif")
UNREAD_ENDINGS = (
    *(".gipl.gz", ".gipl", ".mif.gz", ".mif", ".nii.bz2", ".nii.zst", ".mrc", ".par", ".head"),
    *(".vti", ".lsm", ".czi", ".nd2", ".lif", ".ims", ".aim", ".isq", ".vff", ".fdf"),
)
"""Volumes that are refused by name, rather than left out."""
VOLUME_ENDINGS = (
    NIBABEL_ENDINGS + NRRD_ENDINGS + META_ENDINGS + MINC_ENDINGS + TIFF_ENDINGS + UNREAD_ENDINGS
)
_PICTURE_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".jp2")
_ARRAY_ENDINGS = (".vtk", ".npy", ".npz", ".h5", ".hdf5", ".mat", ".zarr")
_A_ZIP = "a zip file that can be read", "Unzip it, or export it again"

_UNPORTABLE = re.compile(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]')
_DEVICE = re.compile(r"^(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[\d¹²³])(?= *(\.|$))", re.I)


class Refusal(InputError):
    """Bad input, in the parts that a list of problems shows apart."""

    def __init__(self, file: object, problem: str, fix: str) -> None:
        self.file, self.problem, self.fix = map(printable, (str(file), problem, fix))
        super().__init__(self.file, self.problem, self.fix)

    def __str__(self) -> str:
        return f"{self.file}: {self.problem}. {self.fix}."


@contextmanager
def reading(file: object, kind: str, fix: str = "Copy or export it again") -> Iterator[None]:
    """Turn whatever a parser raises on a damaged file into a refusal."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise Refusal(error.filename or file, "no such file or folder", "Check the path") from None
    except PermissionError:
        raise Refusal(file, "permission denied", "Make it readable") from None
    except MemoryError:
        raise Refusal(file, "too large for the free memory", "Crop or downsample it") from None
    except Exception as error:
        raise Refusal(file, f"cut off, damaged or not {kind}", fix) from error


def require_existing(path: Path) -> Path:
    if path.is_symlink() and not path.exists():
        raise Refusal(path, "is a link to a missing file", "Fetch it, as with `datalad get`")
    if not path.exists():
        raise Refusal(path, "no such file or folder", "Check the path")
    return path


def log_warning(text: str) -> None:
    """For what is skipped while searching, and so belongs to no scan's or case's notes."""
    logging.getLogger("atlasweave").warning(printable(text))


def ending_of(path: Path) -> str:
    """The format's ending in lower case, or nothing."""
    name = path.name.lower()
    return next((ending for ending in (*VOLUME_ENDINGS, ".dcm") if name.endswith(ending)), "")


def stem_of(path: Path) -> str:
    """A file's name less its format ending, or a folder's own name."""
    if path.suffix.lower() == ZIP:
        return path.stem
    if path.is_dir():
        return path.resolve().name if path.name in ("", "..") else path.name
    return path.name[: len(path.name) - len(ending_of(path))]


def name_of(path: Path) -> str:
    """What a file or folder calls its scan, in the names of results too."""
    return portable(stem_of(path))


def portable(name: str) -> str:
    """A name that every system takes for a file's, once it has an ending.

    What Windows forbids, and bytes that are not UTF-8, are escaped as in a URL. Unlike a `_`,
    that keeps names apart, also between runs. A portable name comes back as it is.
    """
    escaped = _UNPORTABLE.sub(lambda found: quote(os.fsencode(found[0]), safe=""), name)
    return _DEVICE.sub(r"\1_", escaped)


def is_utf8(name: str) -> bool:
    """Whether ITK can take a path. It aborts the process on any other."""
    return os.fsencode(name) == name.encode(errors="replace")


def printable(text: str) -> str:
    """With `\\xe9` for each byte of a name that is not UTF-8, since those cannot be written."""
    return re.sub(r"[\ud800-\udfff]", lambda found: f"\\x{ord(found[0]) % 256:02x}", text)


def folded(name: str) -> str:
    """Equal for names that some file system takes for the same."""
    return unicodedata.normalize("NFC", name).casefold()


def entries(folder: Path) -> list[Path]:
    """A folder's contents in order, less what operating systems and archivers leave there."""
    litter = ("__macosx", "thumbs.db", "desktop.ini")
    with reading(
        folder, *(_A_ZIP if isinstance(folder, ZipPath) else ("a folder", "Check the path"))
    ):
        paths = sorted(folder.iterdir())
    return [p for p in paths if not p.name.startswith(".") and p.name.lower() not in litter]


def volume_files(folder: Path) -> list[Path]:
    """The volumes directly in a folder. A `.hdr`/`.img` pair counts once."""
    named = [p for p in entries(folder) if ending_of(p) in VOLUME_ENDINGS and not p.is_dir()]
    pairs = {name_of(p) for p in named if ending_of(p).startswith(".hdr")}
    files = [p for p in named if not (ending_of(p).startswith(".img") and name_of(p) in pairs)]
    return [path for path in files if not is_dicom(path)]


def report_other_images(folder: Path) -> None:
    """Name the files that may be previews, meshes or caches, but may also be meant as scans."""
    endings = _PICTURE_ENDINGS + _ARRAY_ENDINGS
    if names := [
        p.name for p in entries(folder) if p.suffix.lower() in endings and not is_dicom(p)
    ]:
        log_warning(
            f"{folder}: skipped {listed(names)}. Convert any that are 3D scans or labels to NIfTI."
        )


def is_dicom(path: Path) -> bool:
    """By its contents: scanners give DICOM files any ending, `.img` among them."""
    if not path.is_file() or path.name.upper() == "DICOMDIR":
        return False
    ending = ending_of(path)
    is_zipped = isinstance(path, ZipPath)
    if ending in VOLUME_ENDINGS and not (is_zipped or os.access(path, os.R_OK)):
        return False  # refused in its turn, as a volume
    with reading(path, *(_A_ZIP if is_zipped else ["a file"])), path.open("rb") as file:
        start = file.read(132)
    # Old files have no preamble, and open with an element of group 8. Bare voxels may, too.
    is_bare = path.suffix.lower() == ".raw" or (
        ending == ".img" and any(path.with_suffix(end).exists() for end in (".hdr", ".HDR"))
    )
    is_old = start[:2] == b"\x08\x00" and start[3:4] == b"\x00" and not is_bare
    return start[128:] == b"DICM" or is_old


def listed(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def read_json(path: Path) -> dict:
    def without_repeats(pairs: list[tuple[str, object]]) -> dict:
        result = dict(pairs)
        for key, value in pairs:
            if result[key] is not value and result[key] != value:
                raise Refusal(path, f'has the key "{key}" twice', "Join the two, or remove one")
        return result

    with reading(path, "a JSON object"):
        try:
            return dict(json.loads(path.read_bytes(), object_pairs_hook=without_repeats).items())
        except json.JSONDecodeError as error:
            problem = f"not valid JSON at line {error.lineno} ({error.msg})"
            raise Refusal(path, problem, "Correct that line") from None


def one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f]+", " ", text).strip()
