"""Writes rows to Parquet a few at a time."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlkernel.data.dataset import ROW_GROUP_CHARS


def write_parquet(rows: Iterable[dict[str, Any]], schema: pa.Schema, path: Path) -> None:
    """Keys that `schema` lacks are left out. The same rows give the same bytes."""
    group: list[dict[str, Any]] = []
    chars = 0
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        for row in rows:
            group.append(row)
            chars += _size(row)
            if chars > ROW_GROUP_CHARS:
                writer.write_table(pa.Table.from_pylist(group, schema))
                group, chars = [], 0
        if group:
            writer.write_table(pa.Table.from_pylist(group, schema))


def _size(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 8
