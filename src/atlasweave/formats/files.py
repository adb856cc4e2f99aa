"""File names, and refusals that name a file."""

import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from atlasweave.runtime.errors import InputError

NIBABEL_ENDINGS = (".nii.gz", ".nii", ".hdr.gz", ".hdr", ".img.gz", ".img", ".mgz", ".mgh")
NRRD_ENDINGS = (".seg.nrrd", ".nrrd", ".seg.nhdr", ".nhdr")
META_ENDINGS = (".mha", ".mhd")
VOLUME_ENDINGS = NIBABEL_ENDINGS + NRRD_ENDINGS + META_ENDINGS


class Refusal(InputError):
    """Bad input, in the parts that a list of problems shows apart."""

    def __init__(self, file: object, problem: str, fix: str) -> None:
        self.file, self.problem, self.fix = str(file), problem, fix
        super().__init__(self.file, problem, fix)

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


def ending_of(path: Path) -> str:
    """The format's ending in lower case, or nothing."""
    name = path.name.lower()
    return next((ending for ending in (*VOLUME_ENDINGS, ".dcm") if name.endswith(ending)), "")


def name_of(path: Path) -> str:
    """A file's name less its format ending, or a folder's own name."""
    if path.is_dir():
        return path.resolve().name if path.name in ("", "..") else path.name
    return path.name[: len(path.name) - len(ending_of(path))]


def folded(name: str) -> str:
    """Equal for names that some file system takes for the same."""
    return unicodedata.normalize("NFC", name).casefold()


def entries(folder: Path) -> list[Path]:
    """A folder's contents in order, less what operating systems and archivers leave there."""
    litter = ("__macosx", "thumbs.db", "desktop.ini")
    with reading(folder, "a folder", "Check the path"):
        paths = sorted(folder.iterdir())
    return [p for p in paths if not p.name.startswith(".") and p.name.lower() not in litter]


def volume_files(folder: Path) -> list[Path]:
    """The volumes directly in a folder. A `.hdr`/`.img` pair counts once."""
    files = [p for p in entries(folder) if ending_of(p) in VOLUME_ENDINGS and not p.is_dir()]
    pairs = {name_of(p) for p in files if ending_of(p).startswith(".hdr")}
    return [p for p in files if not (ending_of(p).startswith(".img") and name_of(p) in pairs)]


def is_dicom(path: Path) -> bool:
    if ending_of(path) in VOLUME_ENDINGS or not path.is_file() or path.name.upper() == "DICOMDIR":
        return False
    with reading(path, "a file"), path.open("rb") as file:
        start = file.read(132)
    # Old files have no preamble, and open with an element of group 8.
    is_old = start[:2] == b"\x08\x00" and start[3:4] == b"\x00" and path.suffix.lower() != ".raw"
    return start[128:] == b"DICM" or is_old


def listed(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
