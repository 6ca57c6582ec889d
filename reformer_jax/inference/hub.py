"""Models on the Hugging Face Hub, named `hf://OWNER/NAME`, with `@REVISION` if one is wanted."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from reformer_jax.errors import UserError
from reformer_jax.runtime import files

SCHEME = "hf://"


def download(name: str, file_names: Sequence[str], optional: str) -> Path:
    """The cached folder with these files of one commit. Nothing else is fetched, so no code is."""
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    repository, revision = _parse(name)
    with _reporting(
        f"Cannot get {name}", "Check the name and the network. A private model needs `hf auth login`."
    ):
        first = huggingface_hub.hf_hub_download(repository, file_names[0], revision=revision)
        folder = Path(first).parent
        try:
            huggingface_hub.hf_hub_download(repository, optional, revision=folder.name)
        except EntryNotFoundError as error:
            # The local kind means that the hub did not answer, so the file may well exist.
            if isinstance(error, LocalEntryNotFoundError) and not (folder / file_names[-1]).exists():
                raise
        for other in file_names[1:]:
            huggingface_hub.hf_hub_download(repository, other, revision=folder.name)
    return folder


def commit(name: str, contents: Mapping[str, bytes], private: bool) -> str:
    """Writes the files in one commit, making the repository if need be. Returns its address."""
    import huggingface_hub

    (repository, branch), api = _parse(name), huggingface_hub.HfApi()
    with _reporting(
        f"Cannot upload to {name}", "Check the network, and `hf auth login` with a token that may write."
    ):
        address = api.create_repo(repository, private=private, exist_ok=True)
        if private and not api.model_info(repository).private:
            raise UserError(
                f"{name} exists and is public. To publish the model there, give --public (private=False)."
            )
        additions = [huggingface_hub.CommitOperationAdd(path, content) for path, content in contents.items()]
        api.create_commit(
            repository, additions, commit_message="Upload a reformer-jax model", revision=branch
        )
    return str(address)


def _parse(name: str) -> tuple[str, str | None]:
    if not (match := re.fullmatch(r"([\w.-]+/[\w.-]+)(?:@(\S+))?/?", name.removeprefix(SCHEME))):
        raise UserError(f"{name} names no model on the hub. Write it as {SCHEME}OWNER/NAME.")
    return match[1], match[2]


@contextlib.contextmanager
def _reporting(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The client raises its own kinds, and those of its HTTP library.
        raise UserError(f"{what}: {files.reason(error.__cause__ or error)}. {remedy}") from error
