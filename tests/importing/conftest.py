import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from reformer_jax.formats.torch_checkpoint_infos import Infos


def load_reference(name):
    with np.load(Path(__file__).parents[1] / "reference" / f"{name}.npz") as file:
        arrays = dict(file)
    options = json.loads(str(arrays["config_json"])) | {"caption_model": "relation_transformer"}
    words = [f"w{number}" for number in range(1, options["vocab_size"])] + ["UNK"]
    state = {key: array for key, array in arrays.items() if key.startswith(("att_embed.", "model."))}
    return SimpleNamespace(**arrays, state=state, infos=Infos(options, words))


@pytest.fixture(scope="module", params=["ort_tiny", "ort_tiny_legacy"])
def reference(request):
    """A tiny model of ORT's own code, with its inputs and outputs."""
    return load_reference(request.param)


@pytest.fixture
def legacy():
    """The reference whose extra skip only the infos file tells of."""
    return load_reference("ort_tiny_legacy")
