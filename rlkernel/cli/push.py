"""`rlkernel push`: publish runs with their views, or a checkpoint, on the Hugging Face Hub."""

from rlkernel.data.hub import PushConfig, push
from rlkernel.report.progress import plain

Config = PushConfig


def run(config: Config) -> None:
    pushed = push(config)
    if config.dry_run:
        print(plain(pushed.card))
    for path, size_bytes in pushed.file_bytes.items():
        print(f"{size_bytes:>15,} bytes  {path}")
    for kind, count in pushed.removed.items():
        print(f"Taken out: {kind} ({count:,})")
    where = f"({'private' if pushed.private else 'public'}{f', tag {config.tag}' if config.tag else ''})"
    print(
        f"Pushed to {pushed.url} {where}" if pushed.url else f"Nothing was sent. It would go to {config.repo} {where}."
    )
