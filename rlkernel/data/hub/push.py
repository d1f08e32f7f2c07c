"""Prepares what is to be published, and sends it unless this is a preview."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from rlkernel.data.hub.bundle import CARD_NAME
from rlkernel.data.hub.config import PushConfig
from rlkernel.data.hub.dataset import dataset_bundle
from rlkernel.data.hub.model import model_bundle
from rlkernel.data.hub.scrub import Scrubber
from rlkernel.data.hub.upload import require_token, upload


@dataclass(frozen=True)
class Pushed:
    url: str | None  # None after a preview
    private: bool
    card: str
    file_bytes: dict[str, int]
    removed: dict[str, int]  # how many paths, addresses and user names were taken out


def push(config: PushConfig) -> Pushed:
    if not config.dry_run:
        require_token()
    scrub = Scrubber([*config.run_dir, *(config.views or []), *filter(None, [config.model])])
    with tempfile.TemporaryDirectory(prefix="rlkernel-push-") as scratch:
        stage = Path(scratch)
        bundle = (
            model_bundle(config.model, config, scrub, stage) if config.model else dataset_bundle(config, scrub, stage)
        )
        (stage / CARD_NAME).write_text(bundle.card, encoding="utf-8")
        files = {CARD_NAME: stage / CARD_NAME} | bundle.files
        url, private = (None, config.private) if config.dry_run else upload(bundle, files, config)
        sizes = {path: file.stat().st_size for path, file in files.items()}
    return Pushed(url, private, bundle.card, sizes, dict(scrub.removed))
