"""Discovery of the splits of a folder or a Hub data set, and of their files. `sources.py` reads those files."""

import glob
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from tango_fast.data.files import FORMATS, file_format, is_too_large_for_json, without_compression
from tango_fast.errors import InputError, first_line, log, warn
from tango_fast.runtime.files import read_json, write_json
from tango_fast.runtime.hub import fetch_from_hub

Shard = Any  # This is the path of a file, or a `datasets.Dataset`, whose Arrow columns are already typed.
Splits = dict[str, list[Shard]]

_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train|training)|(?P<test>test|testing|eval|evaluation)"
    r"|(?P<validation>validation|valid|val|dev)|(?P<held_out>h[eo]ld[-_]?out))(?:s|set|data)?(?![a-z])"
)
_SHARD_NAME = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")  # `push_to_hub` names its shards like this.
_SAVE_TO_DISK_FILES = ("state.json", "dataset_dict.json")
_METADATA = (*_SAVE_TO_DISK_FILES, "config.json", "dataset_info.json", "dataset_infos.json")


def is_one_file(source: str) -> bool:
    """Return whether the source names a file, which may be missing, rather than a folder or a Hub data set."""
    if source_folder(source):
        return False
    path = Path(source).expanduser()
    return path.exists() or file_format(path) in FORMATS or bool(re.match(r"[./~]|.*/.*/|$", source))


def source_folder(source: str) -> Path | None:
    """Return the local folder that a source of the form `FOLDER[:SUBSET][@SPLIT]` names, or None."""
    folder = Path(_parse_source(source)[0]).expanduser()
    return folder if source and folder.is_dir() else None


def with_split(source: str, default: str) -> str:
    """Return the source, with `@default` appended if it has several splits and names none.

    Warn if training would read a source whose only split is meant for something else, such as a test split.
    """
    if is_one_file(source) or _parse_source(source)[2]:
        return source
    splits = _list_splits(source)
    names = _select_splits(source, splits, default)  # This raises if the source lacks the default split.
    if len(splits) > 1:
        log.info("%s has the splits %s, of which %s is read", source, list(splits), default)
        return f"{source}@{default}"
    if default == "train" and _split_in_name(Path(names[0])) not in ("", "train"):
        warn("%s has no train split, so training gets its %s split", source, names[0])
    return source


def list_shards(source: str) -> list[Shard]:
    """Return the shards of the split that the source names, or of its only split."""
    splits = _list_splits(source)
    return [shard for name in _select_splits(source, splits) for shard in splits[name]]


def _select_splits(source: str, splits: Splits, default: str = "") -> list[str]:
    """Return the names of the splits to read, and raise an `InputError` if the source lacks any of them.

    They are the ones that the source names, or else its only split, or else `default`. `A+B` names two splits.
    """
    named = _parse_source(source)[2]
    wanted = named or (next(iter(splits)) if len(splits) == 1 else default)
    names = [wanted] if wanted in splits else wanted.split("+")
    if not set(names) <= splits.keys():
        base = source.removesuffix(f"@{named}")
        raise InputError(f"{source} has the splits {list(splits)}: name the one to read, as in {base}@SPLIT")
    return names


def _parse_source(source: str) -> tuple[str, str, str]:
    """Split `NAME[:SUBSET][@SPLIT]` into its three parts. A path that exists is taken as the name in its entirety."""
    match = re.fullmatch(r"(.+?)(?::([^:@/]*))?(?:@([^@/]*))?", source)
    if not match or Path(source).expanduser().exists():
        return source, "", ""
    return match[1], match[2] or "", match[3] or ""


def _list_splits(source: str) -> Splits:
    """Return the shards of each split of a folder or a Hub data set.

    A folder's splits are those that `save_to_disk` wrote, those that its data set card declares, or else those that
    its file names give.
    """
    name, subset, split = _parse_source(source)
    folder = source_folder(source)
    try:
        if not folder:
            return fetch_from_hub(source, partial(_download_splits, name, subset, split))
        card = folder / "README.md"
        if any((folder / marker).exists() for marker in _SAVE_TO_DISK_FILES):
            return _as_splits(_import_datasets().load_from_disk(str(folder)), "train")
        if subset or (card.is_file() and re.search(rb"\A\s*---(?s:.*)\nconfigs:", card.read_bytes())):
            return {key: list(map(Path, files)) for key, files in _declared_files(str(folder), subset).items()}
    except Exception as error:  # The Hub's client raises many kinds of exception, some from its HTTP library.
        raise InputError(
            f"{source!r} is not a file, and not a data set that loads ({first_line(error)}): check it, name a subset "
            "as NAME:SUBSET, or give the data files themselves"
        ) from None
    return _group_by_split(folder)


def _group_by_split(folder: Path) -> Splits:
    """Group a folder's data files by the split that their paths name. Files that name none are one split."""
    names = (Path(name) for name in sorted(glob.glob("**", root_dir=folder, recursive=True)))
    files = [name for name in names if not ((folder / name).is_dir() or "/__" in f"/{name}" or name.name in _METADATA)]
    splits: Splits = defaultdict(list)
    stems: dict[Path, Path] = {}
    for name in files:
        if set(FORMATS) & set(map(str.lower, name.suffixes)):  # The reader will refuse `a.csv.zip`, with the remedy.
            first = stems.setdefault(without_compression(name).with_suffix(""), name)
            if first != name:
                raise InputError(f"{folder} holds {first} and {name}, which may be copies: list the files to read")
            splits[_split_in_name(name)].append(folder / name)
    if not splits:
        raise InputError(f"{folder} holds no data files: it needs some that end in {', '.join(FORMATS)}")
    unclear = [paths[0] for split, paths in splits.items() if not split.isidentifier()]
    if unclear and len(splits) > 1:
        other = next(paths[0] for split, paths in splits.items() if split and paths[0] != unclear[0])
        raise InputError(
            f"{folder} holds {other}, whose name gives a split, and {unclear[0]}, whose split is unclear: list the "
            "files to read, or move them into folders named train and test"
        )
    known = set(stems.values())
    unread = [str(name) for name in files if name.suffix not in ("", ".md") and name not in known]
    if unread:
        warn("%d files in %s have an unsupported format and are skipped, such as %s", len(unread), folder, unread[0])
    return {split or "train": paths for split, paths in splits.items()}


def _split_in_name(name: Path) -> str:
    """Return the split that the outermost part of the path names, "" for none, or "A or B" for several."""
    shard = _SHARD_NAME.fullmatch(name.as_posix())
    if shard:
        return shard[1]
    words = ({str(match.lastgroup) for match in _SPLIT_WORD.finditer(part.lower())} for part in name.parts)
    return " or ".join(sorted(next(filter(None, words), ())))


def _download_splits(name: str, subset: str, split: str) -> Splits:
    """Download a data set from the Hub, and return its splits.

    `datasets` infers types for the cells of CSV and JSON files, which changes answers such as `007`. Those splits are
    therefore returned as their original files, wherever `sources.py` can read them.
    """
    datasets = _import_datasets()
    splits = _as_splits(datasets.load_dataset(name, subset or None, split=split or None), split)
    first = next(iter(splits.values()))[0]
    if first.info.builder_name not in ("csv", "json"):
        return splits
    # The list of the original files is cached, so that a host without a network can find them.
    listing = Path(first.cache_files[0]["filename"]).with_name("source_files.json")
    if not listing.exists() or not all(Path(file).exists() for files in read_json(listing).values() for file in files):
        write_json(listing, datasets.DownloadManager().download(_declared_files(name, subset)))
    for key in splits:
        files = [Path(file) for piece in key.split("+") for file in read_json(listing).get(piece, [""])]
        if all(map(_has_reader, files)):
            splits[key] = files
        else:
            warn("only `datasets` can read %s@%s, and it may reformat numbers: check it with `data show`", name, key)
    return splits


def _has_reader(file: Path) -> bool:
    """Return whether `sources.py` can read the file."""
    return file_format(file) in FORMATS and not (file_format(file) == ".json" and is_too_large_for_json(file))


def _declared_files(name: str, subset: str) -> dict[str, list[str]]:
    """Return each split's files, as the data set's card or the layout of its repository defines them."""
    declared = _import_datasets().load_dataset_builder(name, subset or None).config.data_files
    return {str(split): list(files) for split, files in declared.items()}


def _as_splits(dataset: Any, split: str) -> Splits:
    """Convert a `DatasetDict` to splits. A single `Dataset` becomes the one split named `split`."""
    return {str(key): [rows] for key, rows in dataset.items()} if isinstance(dataset, dict) else {split: [dataset]}


def _import_datasets() -> Any:
    """Import `datasets`, which takes seconds, and silence it."""
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # Otherwise it logs each error before raising it.
    return datasets
