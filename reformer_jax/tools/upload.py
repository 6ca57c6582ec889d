"""Sharing a model folder."""

from etils import epath

from reformer_jax.config_files import UsersCode
from reformer_jax.inference import hub
from reformer_jax.inference.folder import CARD_FILE, WEIGHTS_FILE, find_model, load_model
from reformer_jax.inference.readme import README_FILE, readme


def upload(model: epath.PathLike, name: str, *, private: bool = False, code: UsersCode = ()) -> str:
    """Puts a model folder on the Hugging Face Hub as `hf://OWNER/NAME`, and returns its address.

    The model is opened first, with `code` as in `load`, so a damaged one is never shared. Only its card,
    weights and README go.
    """
    folder = find_model(model)
    contents = {README_FILE: readme(*load_model(folder, code), scores={}).encode()}
    present = (folder / file for file in (README_FILE, CARD_FILE, WEIGHTS_FILE) if (folder / file).exists())
    return hub.upload(name, contents | {path.name: path.read_bytes() for path in present}, private)
