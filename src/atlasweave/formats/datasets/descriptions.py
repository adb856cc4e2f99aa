"""Finding and reading a `dataset.json`, and what it says about its scans."""

import re
from difflib import get_close_matches
from pathlib import Path

from atlasweave.formats.archives import is_zipped
from atlasweave.formats.files import Refusal, entries, read_json, reading
from atlasweave.image.volumes import Modality

_ENTRIES = "labels", "structures", "aliases", "channel_names"
_MODALITY_WORDS: dict[Modality, str] = {
    "CT": r"(ce|nc|cb|ld)?ct|c?cta|tomography",
    "MR": r"mr[ia]?|resonance|(t1|t2|pd)(w|c|n|f|ce|gd|starw?)?|flair|adc|dwi|swi|mp2?rage|lge",
}


def description_in(folder: Path) -> Path | None:
    """A folder's `dataset.json`. For a zip file, one beside it goes first."""
    folders = [folder.parent, folder] if is_zipped(folder) else [folder]
    paths = (path for each in folders for path in entries(each))
    return next((path for path in paths if path.name.lower() == "dataset.json"), None)


def read_description(path: Path) -> dict:
    """Other programs add entries of their own, so only a misspelling of ours is refused."""
    description = read_json(path)
    for key in description:
        meant = get_close_matches(key.casefold(), _ENTRIES, n=1, cutoff=0.8)
        if meant and meant[0] not in description:
            raise Refusal(path, f'has an unknown entry "{key}"', f'Call it "{meant[0]}"')
    return description


def stated_channels(folder: Path, channel: int | None) -> tuple[str, ...]:
    """What a folder's `dataset.json` calls the channels that are read, if anything."""
    if (path := description_in(folder)) is None:
        return ()
    with reading(path, "a dataset.json", 'Write "channel_names" as {"0": "CT"}'):
        description = read_description(path)
        names = description.get("channel_names") or description.get("modality") or {}
        if not isinstance(names, dict):
            names = dict(enumerate([names] if isinstance(names, str) else names))
    by_channel = {int(key): str(name) for key, name in names.items() if str(key).isdecimal()}
    if channel in by_channel:
        return (by_channel[channel],)
    return tuple(by_channel[number] for number in sorted(by_channel))


def modality_named(name: str) -> Modality | None:
    """nnU-Net's names also choose a normalisation, and then say nothing: `zscore`, `non-CT`."""
    words = re.findall(r"[a-z\d]+", name.lower())
    found = [
        modality
        for modality, pattern in _MODALITY_WORDS.items()
        if any(re.fullmatch(pattern, word) for word in words)
    ]
    return (
        found[0] if len(found) == 1 and not {"non", "not", "pet", "emission"} & {*words} else None
    )
