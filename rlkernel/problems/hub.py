"""Data sets with a column of problems, on the Hugging Face Hub or on disk."""

from pathlib import Path
from typing import Any

from rlkernel.errors import UsageError
from rlkernel.problems.config import ProblemsConfig
from rlkernel.problems.selection import select
from rlkernel.types import Problem

_SOURCE_COLUMNS = ("problem", "code")
_ID_COLUMNS = ("id", "problem_id", "name")


def load_hub(config: ProblemsConfig) -> list[Problem]:
    """One problem a row, blank rows aside. Where there are several splits, an id starts with its split."""
    path = config.path or ""
    splits = open_splits(path, subset=config.subset, revision=config.revision, split=config.split)
    origin = "local data set" if Path(path).expanduser().exists() else "@".join(filter(None, (path, config.revision)))
    sources: dict[str, str] = {}
    for split, rows in splits.items():
        prefix = f"{split}/" if len(splits) > 1 else ""
        for id_, source in zip(_ids(rows, config.id_column), _sources(rows, config.column), strict=True):
            if source.strip():
                sources[prefix + id_] = source
    if not sources:
        raise UsageError(f"the data set {path} has no problems")
    return [Problem(id_, sources[id_], origin) for id_ in select(sources, config.ids)]


def open_splits(
    path: str, *, subset: str | None = None, revision: str | None = None, split: str | None = None
) -> dict[str, Any]:
    """The splits, by name, of a data set on the Hub, in a folder or in one data file."""
    import datasets

    local = Path(path).expanduser()
    if revision and local.exists():
        raise UsageError(f"problems.revision is for the Hub, but {path} is on this machine")
    try:
        if local.is_file():
            loaded = datasets.load_dataset(str(local.resolve().parent), data_files=local.name, split=split)
        else:
            where = str(local.resolve()) if local.exists() else path
            loaded = datasets.load_dataset(where, subset, revision=revision, split=split)
    except Exception as error:  # the client lets through whatever its HTTP library and its file readers raise
        reason = " ".join(str(error.__cause__ or error).split())[:300]
        raise UsageError(f"cannot load the data set {path}: {reason}") from error
    return {split: loaded} if split else dict(loaded)


def column_of(rows: Any, name: str) -> list[Any]:
    if name not in rows.column_names:
        raise UsageError(f"the data set has no column {name!r}; it has {rows.column_names}")
    return list(rows[name])


def clean_source(cell: str | None) -> str:
    return (cell or "").removeprefix("\ufeff").replace("\r\n", "\n")


def _sources(rows: Any, column: str | None) -> list[str]:
    column = column or next((name for name in _SOURCE_COLUMNS if name in rows.column_names), None)
    if column is None:
        raise UsageError(f"set problems.column to the column that holds the problems, one of {rows.column_names}")
    cells = column_of(rows, column)
    if not all(cell is None or isinstance(cell, str) for cell in cells):
        raise UsageError(f"the column {column!r} does not hold text; set problems.column")
    return [clean_source(cell) for cell in cells]


def _ids(rows: Any, id_column: str | None) -> list[str]:
    for name in [id_column] if id_column else [name for name in _ID_COLUMNS if name in rows.column_names]:
        ids = [str(cell) for cell in column_of(rows, name) if cell is not None]
        if len(set(ids)) == len(rows):
            return ids
    if id_column:
        raise UsageError(f"problems.id_column: the column {id_column!r} has missing or repeated values")
    return [str(row) for row in range(len(rows))]
