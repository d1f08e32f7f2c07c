"""Sends a bundle to the Hub in one commit, so that a repository never holds half a version."""

import hashlib
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, get_token
from huggingface_hub.errors import HfHubHTTPError

from rlkernel.data.hub.bundle import Bundle
from rlkernel.data.hub.config import PushConfig
from rlkernel.errors import MachineError, RlkernelError, UsageError
from rlkernel.text import one_line


def upload(bundle: Bundle, files: dict[str, Path], config: PushConfig) -> tuple[str, bool]:
    """The repository's address, and whether it is private. `files` includes the card."""
    try:
        return _upload(HfApi(), bundle, files, config)
    except RlkernelError:
        raise
    except Exception as error:  # the client passes on the errors of two HTTP libraries, and has plain ones of its own
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status in (401, 403):
            raise UsageError(f"the Hub's token may not write to {config.repo} ({status}): check both") from error
        cause = one_line(str(error), 300) or type(error).__name__
        raise MachineError(f"the push failed ({cause}); the same command goes on from here") from error


def require_token() -> None:
    if not get_token():
        raise UsageError("push needs a Hub token that may write: run `hf auth login`, or set HF_TOKEN")


def _upload(api: HfApi, bundle: Bundle, files: dict[str, Path], config: PushConfig) -> tuple[str, bool]:
    kind = bundle.repo_type
    url = api.create_repo(config.repo, repo_type=kind, private=config.private, exist_ok=True)
    repo = url.repo_id
    private = bool(api.repo_info(repo, repo_type=kind).private)
    if config.private and not private:
        raise UsageError(f"{repo} exists and is public: say private=false to publish there, or name another repo")
    tagged = bool(config.tag) and any(tag.name == config.tag for tag in api.list_repo_refs(repo, repo_type=kind).tags)
    tree = api.list_repo_tree(repo, repo_type=kind, recursive=True, revision=config.tag if tagged else None)
    there = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
    stale = [path for path in there.keys() - files.keys() if any(fnmatchcase(path, old) for old in bundle.replaces)]
    if tagged:
        if stale or not all(path in there and _is_same(file, there[path]) for path, file in files.items()):
            raise UsageError(f"tag={config.tag} already names another version of {repo}: choose a new tag")
        return str(url), private
    operations: list[CommitOperationAdd | CommitOperationDelete] = [CommitOperationDelete(path) for path in stale]
    operations += [CommitOperationAdd(path, file) for path, file in files.items()]
    commit = api.create_commit(
        repo, operations, repo_type=kind, commit_message=f"Push {config.tag or kind} with rlkernel"
    )
    if config.tag:
        api.create_tag(repo, repo_type=kind, tag=config.tag, revision=commit.oid)
    return str(url), private


def _is_same(local: Path, remote: RepoFile) -> bool:
    """The Hub names a large file by its SHA-256, and any other as Git does."""
    digest = hashlib.sha256() if remote.lfs else hashlib.sha1(b"blob %d\0" % local.stat().st_size)
    with local.open("rb") as file:
        found = hashlib.file_digest(file, lambda: digest).hexdigest()
    return found == (remote.lfs.sha256 if remote.lfs else remote.blob_id)
