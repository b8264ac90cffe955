"""Finds the data files of a directory, and the split that each belongs to."""

import re
from collections import defaultdict
from pathlib import Path

lazy import datasets
lazy from huggingface_hub import metadata_load

from align.data.file_reader import FORMAT_SUFFIXES, get_format_suffix

# The keywords and file names that `datasets` recognizes.
SPLITS_BY_KEYWORD = (
    dict.fromkeys(["train", "training"], "train")
    | dict.fromkeys(["validation", "valid", "dev", "val"], "validation")
    | dict.fromkeys(["test", "testing", "eval", "evaluation"], "test")
)
SHARD_PATTERN = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")
NON_DATA_PATTERN = re.compile(
    r"(readme|licen[cs]e|copying|notice|authors|changelog|citation)(\.(txt|rst|cff|bib))?"
    r"|(config|dataset_infos?)\.json|_success|(md5|sha\d+)sums|thumbs\.db|desktop\.ini"
    r"|.*\.(md|py|sh|ipynb|png|jpe?g|svg|crc|md5|sha\d+)",
    re.IGNORECASE,
)
MAX_LISTED_FILES = 5


def declares_configurations(directory: Path) -> bool:
    """Return whether its dataset card lists configurations, as a copy of a Hub data set's does."""
    card_path = directory / "README.md"
    if not card_path.is_file() or not card_path.read_bytes().lstrip().startswith(b"---"):
        return False
    return "configs" in (metadata_load(card_path) or {})


def find_data_files(directory: Path, name: str | None) -> dict[str | None, list[Path]]:
    """Return the files by split, or under None without splits. `name` selects a configuration."""
    if declares_configurations(directory):
        data_files = datasets.load_dataset_builder(str(directory), name).config.data_files or {}
        return {str(split): list(map(Path, files)) for split, files in data_files.items()}
    paths = [
        path
        for path in sorted(directory.rglob("*"))
        if (path.is_symlink() or not path.is_dir())
        and not NON_DATA_PATTERN.fullmatch(path.name)
        and not any(
            part.startswith((".", "__", "~$")) for part in path.relative_to(directory).parts
        )
    ]
    files = [path for path in paths if get_format_suffix(path) in FORMAT_SUFFIXES]
    if not files and len({get_format_suffix(path) for path in paths}) <= 1:
        return {}  # `datasets` may read this format, but of several it would read only one
    if other_paths := sorted({*paths} - {*files}):
        raise ValueError(
            f"{format_paths(other_paths, directory)} may hold rows, but only "
            f"{', '.join(FORMAT_SUFFIXES)} files are read. Convert each to one of these formats or "
            "move it out of the directory, or name one file instead of the directory."
        )
    return _group_by_split(files, directory)


def format_paths(paths: list[Path], directory: Path) -> str:
    names = [str(path.relative_to(directory, walk_up=True)) for path in paths[:MAX_LISTED_FILES]]
    omitted_count = len(paths) - len(names)
    return ", ".join(names) + f" and {omitted_count} more" * bool(omitted_count)


def _group_by_split(files: list[Path], directory: Path) -> dict[str | None, list[Path]]:
    """A keyword alone does not make a split: training-dept.jsonl may be one file of many.

    There are splits if a name is only a keyword and numbers (train-01.csv, train/), if two names
    differ only in the keyword (sft_train, sft_val), or if every name contains a keyword.
    """
    files_by_split = defaultdict[str | None, list[Path]](list)
    splits_by_remainder = defaultdict[tuple[str, ...], set[str]](set)
    for path in files:
        split, remainder = _parse_split(path.relative_to(directory))
        files_by_split[split].append(path)
        if split:
            splits_by_remainder[remainder].add(split)
    has_splits = (
        () in splits_by_remainder
        or any(len(splits) > 1 for splits in splits_by_remainder.values())
        or (None not in files_by_split and len(files_by_split) > 1)
    )
    if not has_splits:
        return {None: files}
    if unassigned := files_by_split.pop(None, None):
        raise ValueError(
            f"it has the splits {', '.join(map(str, files_by_split))}, but no split's name is in "
            f"{format_paths(unassigned, directory)}. Rename or move those files, or name one file "
            "instead of the directory."
        )
    return dict(files_by_split)


def _parse_split(relative_path: Path) -> tuple[str | None, tuple[str, ...]]:
    """Return the split that the path names, and the other words of the name that contains it."""
    if match := SHARD_PATTERN.fullmatch(relative_path.as_posix()):
        return match[1], ()
    stem = relative_path.name.casefold().rpartition(get_format_suffix(relative_path))[0]
    candidates = []
    for name in [*relative_path.parent.parts, stem]:
        words = re.findall(r"[^\W\d_]+", re.sub(r"\d-of-\d", "", name.casefold()))
        if keyword := next((word for word in words if word in SPLITS_BY_KEYWORD), None):
            remainder = tuple(word for word in words if word != keyword)
            candidates.append((SPLITS_BY_KEYWORD[keyword], remainder))
    return min(candidates, key=lambda candidate: bool(candidate[1])) if candidates else (None, ())
