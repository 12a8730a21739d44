"""Finds the splits of a folder or a Hub data set, and the files of each. `sources.py` reads those files."""

import glob
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from tango_fast.data.files import FORMATS, format_of, is_too_large_for_json, uncompressed
from tango_fast.errors import InputError, first_line, log, warn
from tango_fast.runtime.files import read_json, write_json
from tango_fast.runtime.hub import fetch_from_hub

Part = Any  # the path of a file, or a `datasets.Dataset`, whose Arrow columns have their types already
Splits = dict[str, list[Part]]

_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train|training)|(?P<test>test|testing|eval|evaluation)"
    r"|(?P<validation>validation|valid|val|dev)|(?P<held_out>h[eo]ld[-_]?out))(?:s|set|data)?(?![a-z])"
)
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")  # as `push_to_hub` names them
_SAVED = ("state.json", "dataset_dict.json")  # by `save_to_disk`
_METADATA = (*_SAVED, "config.json", "dataset_info.json", "dataset_infos.json")


def is_one_file(source: str) -> bool:
    """Return whether the source names a file, which may be missing, rather than a folder or a Hub data set."""
    if folder_of(source):
        return False
    path = Path(source).expanduser()
    return path.exists() or format_of(path) in FORMATS or bool(re.match(r"[./~]|.*/.*/|$", source))


def folder_of(source: str) -> Path | None:
    folder = Path(_parse(source)[0]).expanduser()
    return folder if source and folder.is_dir() else None


def with_split(source: str, wanted: str) -> str:
    """Return the source with the split to read, as in `FOLDER@train`: its own, the wanted one, or its only one."""
    if is_one_file(source) or _parse(source)[2]:
        return source
    splits = list(_splits(source))
    if len(splits) == 1:
        if wanted == "train" and _split_in_name(Path(splits[0])) not in ("", "train"):
            warn("%s has no train split, so training gets its %s split", source, splits[0])
        return source
    if not set(wanted.split("+")) <= set(splits):
        raise InputError(f"{source} has the splits {splits}: name the one to read, as in {source}@SPLIT")
    log.info("%s has the splits %s, of which %s is read", source, splits, wanted)
    return f"{source}@{wanted}"


def parts_of(source: str) -> list[Part]:
    """Return the parts of the split that the source names, or of its only one. `A+B` names two."""
    splits = _splits(source)
    named = _parse(source)[2] or (next(iter(splits)) if len(splits) == 1 else "")
    names = [named] if named in splits else named.split("+")
    if not set(names) <= splits.keys():
        raise InputError(f"{source} has the splits {list(splits)}: name one of them after an @")
    return [part for name in names for part in splits[name]]


def _parse(source: str) -> tuple[str, str, str]:
    """Split `NAME[:SUBSET][@SPLIT]` into those three. A path that exists is all name."""
    found = re.fullmatch(r"(.+?)(?::([^:@/]*))?(?:@([^@/]*))?", source)
    if not found or Path(source).expanduser().exists():
        return source, "", ""
    return found[1], found[2] or "", found[3] or ""


def _splits(source: str) -> Splits:
    name, subset, split = _parse(source)
    folder = folder_of(source)
    try:
        if not folder:
            return fetch_from_hub(source, partial(_on_the_hub, name, subset, split))
        card = folder / "README.md"
        if any((folder / saved).exists() for saved in _SAVED):
            return _as_splits(_datasets().load_from_disk(str(folder)), "train")
        if subset or (card.is_file() and re.search(rb"\A\s*---(?s:.*)\nconfigs:", card.read_bytes())):
            return {key: list(map(Path, files)) for key, files in _declared_files(str(folder), subset).items()}
    except Exception as error:  # The Hub's client raises many kinds, some from its HTTP library.
        raise InputError(
            f"{source!r} is not a file, and not a data set that loads ({first_line(error)}): check it, name a subset "
            "as NAME:SUBSET, or give the data files themselves"
        ) from None
    return _by_file_name(folder)


def _by_file_name(folder: Path) -> Splits:
    """Group a folder's data files by the split that their paths name. Files that name none are one split."""
    names = (Path(name) for name in sorted(glob.glob("**", root_dir=folder, recursive=True)))
    files = [name for name in names if not ((folder / name).is_dir() or "/__" in f"/{name}" or name.name in _METADATA)]
    splits: Splits = defaultdict(list)
    stems: dict[Path, Path] = {}
    for name in files:
        if set(FORMATS) & set(map(str.lower, name.suffixes)):  # The reader will refuse `a.csv.zip`, with the remedy.
            twin = stems.setdefault(uncompressed(name).with_suffix(""), name)
            if twin != name:
                raise InputError(f"{folder} holds {twin} and {name}, which may be copies: list the files that you mean")
            splits[_split_in_name(name)].append(folder / name)
    if not splits:
        raise InputError(f"{folder} holds no data files: it needs some that end in {', '.join(FORMATS)}")
    unclear = [paths[0] for split, paths in splits.items() if not split.isidentifier()]
    if unclear and len(splits) > 1:
        other = next(paths[0] for split, paths in splits.items() if split and paths[0] != unclear[0])
        raise InputError(
            f"{folder} holds {other}, whose name gives a split, and {unclear[0]}, whose split is unclear: list the "
            "files that you mean, or move them into folders named train and test"
        )
    known = set(stems.values())
    unread = [str(name) for name in files if name.suffix not in ("", ".md") and name not in known]
    if unread:
        warn("%d files in %s are not of a format that is read, such as %s", len(unread), folder, unread[0])
    return {split or "train": paths for split, paths in splits.items()}


def _split_in_name(name: Path) -> str:
    """Return the split that the outermost part of the path names, "" for none, or "A or B" for several."""
    shard = _SHARD.fullmatch(name.as_posix())
    if shard:
        return shard[1]
    words = ({str(found.lastgroup) for found in _SPLIT_WORD.finditer(part.lower())} for part in name.parts)
    return " or ".join(sorted(next(filter(None, words), ())))


def _on_the_hub(name: str, subset: str, split: str) -> Splits:
    """Download a data set. `datasets` retypes the cells of text files, so those are returned as files."""
    datasets = _datasets()
    splits = _as_splits(datasets.load_dataset(name, subset or None, split=split or None), split)
    first = next(iter(splits.values()))[0]
    if first.info.builder_name not in ("csv", "json"):
        return splits
    listing = Path(first.cache_files[0]["filename"]).with_name("source_files.json")  # for hosts with no network
    if not listing.exists() or not all(Path(file).exists() for files in read_json(listing).values() for file in files):
        write_json(listing, datasets.DownloadManager().download(_declared_files(name, subset)))
    for key in splits:
        files = [Path(file) for piece in key.split("+") for file in read_json(listing).get(piece, [""])]
        if all(map(_has_a_reader, files)):
            splits[key] = files
        else:
            warn("only `datasets` can read %s@%s, and it may respell numbers: check it with `data show`", name, key)
    return splits


def _has_a_reader(file: Path) -> bool:
    return format_of(file) in FORMATS and not (format_of(file) == ".json" and is_too_large_for_json(file))


def _declared_files(name: str, subset: str) -> dict[str, list[str]]:
    """Return each split's files, as the data set's card or its place on the Hub defines them."""
    declared = _datasets().load_dataset_builder(name, subset or None).config.data_files
    return {str(split): list(files) for split, files in declared.items()}


def _as_splits(found: Any, split: str) -> Splits:
    return {str(key): [rows] for key, rows in found.items()} if isinstance(found, dict) else {split: [found]}


def _datasets() -> Any:
    """Import `datasets`, which takes seconds, and silence it."""
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # It logs what it then raises.
    return datasets
