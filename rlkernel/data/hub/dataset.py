"""Makes a dataset's repository out of runs and views."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlkernel.data.card import Provenance, Subset, dataset_card
from rlkernel.data.dataset import as_columns, dataset_schema
from rlkernel.data.hub.bundle import Bundle
from rlkernel.data.hub.config import PushConfig
from rlkernel.data.hub.scrub import Scrubber
from rlkernel.data.journal import read_journal
from rlkernel.data.parquet import write_parquet
from rlkernel.data.rows import read_rows
from rlkernel.data.views.config import VIEWS_NAME
from rlkernel.data.views.export import view_subset
from rlkernel.data.views.manifest import DATA_NAME, MANIFEST_NAME, read_manifest
from rlkernel.errors import UsageError

SHARD_ROWS = 10_000  # a push that is repeated sends only the shards that the Hub lacks
ATTEMPTS = "attempts"


def dataset_bundle(config: PushConfig, scrub: Scrubber, stage: Path) -> Bundle:
    """Writes its files under `stage`."""
    run_dirs = list({run_dir.resolve(): run_dir for run_dir in config.run_dir}.values())
    views = _named_views(config.views, run_dirs)
    provenance = Provenance()
    subsets = [_attempts(run_dirs, scrub, stage, provenance)] if run_dirs else []
    for name, folder in views.items():
        manifest = read_manifest(folder)
        try:
            data = pq.ParquetFile(folder / DATA_NAME, pre_buffer=False)
            rows = (scrub(row) for batch in data.iter_batches(256) for row in batch.to_pylist())
            path = _write_shards(rows, data.schema_arrow, stage, name)
        except pa.ArrowInvalid as error:
            raise UsageError(f"{folder / DATA_NAME} is damaged: export that view again") from error
        manifest = manifest.model_validate(scrub(manifest.model_dump()))
        provenance.merge(manifest.provenance)
        subsets.append(view_subset(manifest, name, path))
    card = dataset_card(config.repo.rpartition("/")[2], subsets, provenance, repo=config.repo, license=config.license)
    files = {str(path.relative_to(stage)): path for path in sorted(stage.rglob("*.parquet"))}
    return Bundle("dataset", card, files, ["*/rlkernel-train-*.parquet"])


def _named_views(folders: list[Path] | None, run_dirs: list[Path]) -> dict[str, Path]:
    if folders is None:
        found = (run_dir.glob(f"{VIEWS_NAME}/[!.]*/{MANIFEST_NAME}") for run_dir in run_dirs)
        folders = [manifest.parent for manifests in found for manifest in sorted(manifests)]
    views: dict[str, Path] = {}
    for folder in folders:
        name = re.sub(r"[^\w-]+", "_", folder.resolve().name, flags=re.ASCII)
        if name == ATTEMPTS or name in views:
            raise UsageError(f"two parts of the dataset would be named {name}: rename {folder}, or choose with views=")
        views[name] = folder
    return views


def _attempts(run_dirs: list[Path], scrub: Scrubber, stage: Path, provenance: Provenance) -> Subset:
    statuses: Counter[str] = Counter()
    problems: set[str] = set()

    def rows() -> Iterator[dict[str, Any]]:
        for run_dir in run_dirs:
            with read_journal(run_dir) as journal:
                for stored in read_rows(journal):
                    row = scrub(as_columns(stored))
                    statuses[stored.status] += 1
                    problems.add(stored.problem_hash)
                    ideas = {"model": row["idea_model"], "provider": row["idea_provider"], "replayed": row["replayed"]}
                    provenance.add(row, [row, ideas])
                    yield row

    path = _write_shards(rows(), dataset_schema(), stage, ATTEMPTS)
    if not statuses:
        raise UsageError(f"{run_dirs[0]} has no graded attempt to publish")
    counts = ", ".join(f"{status} {count:,}" for status, count in statuses.most_common())
    about = "Every graded attempt, failures included, with its prompt, reply, verdict and reward."
    notes = [f"Problems: {len(problems):,}. Rows by status: {counts}. Null means not measured."]
    return Subset(ATTEMPTS, path, about, statuses.total(), dataset_schema(), notes)


def _write_shards(rows: Iterator[dict[str, Any]], schema: pa.Schema, stage: Path, name: str) -> str:
    """Returns the pattern of their paths."""
    (stage / name).mkdir()
    for number, first in enumerate(rows):
        shard = chain([first], islice(rows, SHARD_ROWS - 1))
        write_parquet(shard, schema, stage / name / f"rlkernel-train-{number:05}.parquet")
    return f"{name}/rlkernel-train-*.parquet"
