import argparse
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax import UserError
from reformer_jax.cli import main
from reformer_jax.formats.scene_file import read_scenes
from reformer_jax.formats.torch_checkpoint import Infos, read_infos, read_state_dict
from reformer_jax.inference.model import load
from reformer_jax.tools.importing import convert, import_checkpoint

SPECIMENS = Path(__file__).with_name("specimens")
WEIGHTS, INFOS = SPECIMENS / "ort.pth", SPECIMENS / "ort.pkl"


def write_infos(path, words=None, protocol=2, **options):
    infos = read_infos(INFOS)
    vocabulary = {str(number): word for number, word in enumerate(words or infos.words, start=1)}
    content = {"opt": argparse.Namespace(**infos.options | options), "vocab": vocabulary}
    path.write_bytes(pickle.dumps(content | {"best_val_score": np.float64(1.2)}, protocol))
    return path


@pytest.mark.parametrize("name", ["ort", "transformer"])
def test_an_imported_model_gives_the_peers_captions(tmp_path, name):
    assert (
        main(["import", f"{SPECIMENS / name}.pth", f"{SPECIMENS / name}.pkl", str(tmp_path / "model")]) == 0
    )
    model, scenes = load(tmp_path / "model"), list(read_scenes(SPECIMENS / "scenes.jsonl"))
    for beam, expected in json.loads((SPECIMENS / "captions.json").read_text("utf-8"))[name].items():
        assert [scene.caption for scene in model.describe(scenes, beam=int(beam))] == expected


@pytest.mark.parametrize("protocol", range(6))
def test_infos_of_every_pickle_protocol(tmp_path, protocol):
    infos = read_infos(write_infos(tmp_path / "infos.pkl", protocol=protocol))
    assert infos == read_infos(INFOS)
    assert "café" in infos.words


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("carrier", ["infos", "zip", "stream"])
def test_neither_file_can_run_code(tmp_path, carrier):
    bad, payload = tmp_path / "bad", pickle.dumps(MakesAFile(tmp_path / "ran"), 2)
    if carrier == "zip":
        with zipfile.ZipFile(bad, "w") as archive:
            archive.writestr("archive/data.pkl", payload)
    else:
        magic = WEIGHTS.read_bytes()[:15]
        bad.write_bytes(payload if carrier == "infos" else magic + payload)
    with pytest.raises(UserError, match=r"bad .*io\.open, which could run code"):
        import_checkpoint(*((WEIGHTS, bad) if carrier == "infos" else (bad, INFOS)), tmp_path / "model")
    assert list(tmp_path.iterdir()) == [bad]


@pytest.mark.parametrize("name", ["ort.pth", "transformer.pth", "ort.pkl", "transformer.pkl"])
@given(share=st.floats(0, 0.999))
def test_a_file_cut_off_anywhere_is_refused(tmp_path, name, share):
    whole = (SPECIMENS / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(UserError, match=name):
        (read_state_dict if name.endswith("pth") else read_infos)(tmp_path / name)


def test_a_tensor_cannot_reach_past_its_storage(tmp_path):
    with (
        zipfile.ZipFile(SPECIMENS / "transformer.pth") as whole,
        zipfile.ZipFile(tmp_path / "short.pth", "w") as short,
    ):
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[:-4] if name.endswith("/data/0") else whole.read(name))
    with pytest.raises(UserError, match="reaches outside its data"):
        read_state_dict(tmp_path / "short.pth")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"caption_model": "updown"}, "caption_model is 'updown'"),
        ({"norm_att_feat": 1}, "norm_att_feat = 1"),
        ({"use_bn": 2}, "use_bn = 2"),
        ({"eos_idx": 2}, "eos_idx = 2"),
        ({"caption_model": "transformer"}, "use_box = 1"),
        ({"caption_model": "transformer", "use_box": 0}, "WGs.0.bias, which these options give no use for"),
        ({"use_bn": 1}, "lack att_embed.1.weight"),
        ({"box_trignometric_embedding": False}, r"box_weights.kernel comes out as \(64, 16\)"),
        ({"caption_model": "transformer", "use_box": 0, "num_att_heads": 5}, "5 heads"),
        ({"words": ["a", "dog"]}, "for 15 words, but the vocabulary has 2"),
        ({"words": ["skate@@", "board"]}, "BPE"),
    ],
)
def test_what_would_give_other_captions_is_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=f"infos.pkl.*{message}"):
        import_checkpoint(WEIGHTS, write_infos(tmp_path / "infos.pkl", **changes), tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_wrong_files(tmp_path):
    with pytest.raises(UserError, match=r"ort\.pkl is not read as PyTorch weights"):
        import_checkpoint(INFOS, WEIGHTS, tmp_path / "model")
    with pytest.raises(UserError, match=r"ort\.pth has no options and vocabulary"):
        import_checkpoint(WEIGHTS, WEIGHTS, tmp_path / "model")
    with pytest.raises(UserError, match=r"gone\.pkl does not exist"):
        import_checkpoint(WEIGHTS, tmp_path / "gone.pkl", tmp_path / "model")


def test_a_model_is_not_overwritten(tmp_path):
    import_checkpoint(WEIGHTS, INFOS, tmp_path)
    with pytest.raises(UserError, match="exists already"):
        import_checkpoint(WEIGHTS, INFOS, tmp_path)


def test_diverged_weights_are_refused():
    state = read_state_dict(WEIGHTS)
    state["att_embed.0.bias"] = state["att_embed.0.bias"] * np.nan
    with pytest.raises(UserError, match=r"att_embed\.0\.bias holds NaN"):
        convert(state, read_infos(INFOS))


def test_data_parallel_weights_and_a_vocabulary_without_unk():
    state, infos = read_state_dict(WEIGHTS), read_infos(INFOS)
    words = [*infos.words[:-1], "zebra"]
    card, weights = convert(
        {f"module.{name}": tensor for name, tensor in state.items()}, Infos(infos.options, words)
    )
    assert card.words == tuple(words)
    bias = weights["decoder.output_bias"]
    np.testing.assert_array_equal(np.delete(bias, 1), state["model.generator.proj.bias"])
    assert bias[1] < bias[0] - 20
