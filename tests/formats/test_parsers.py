"""The parts that readers are made of, each against the standard library or NumPy."""

import gzip
import json
import pickle
import zipfile
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax import UserError
from reformer_jax.formats.glove import read_glove
from reformer_jax.formats.parsing import json_stream, safe_pickle, text
from reformer_jax.formats.parsing.ids import image_key

JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


def test_image_keys():
    same = [
        391895,
        "391895",
        "000000391895.JPG",
        "val2014\\COCO_val2014_000000391895.jpg",
        "COCO_train2014_391895",
        "391895.0",
        "391895,00",
    ]
    assert set(map(image_key, same)) == {"391895"}
    assert image_key("cafe\u0301.png") == image_key("café")
    different = [
        "0",
        "10",
        "1_0.jpg",
        "a.jpg",
        "a.jpg.1",
        "a.b.jpg",
        "img_10",
        "-10",
        "10.000",
        "10.0.jpg",
        "10.5",
    ]
    assert len(set(map(image_key, different))) == len(different)


@given(st.lists(JSON), JSON, st.sampled_from([4, 8, 40]), st.sampled_from([None, 1]), st.booleans())
def test_streamed_json_equals_loaded_json(tmp_path, monkeypatch, listed, other, chunk, indent, escaped):
    monkeypatch.setattr(text, "_CHUNK", chunk)
    content = json.dumps({"list": listed, "other": other}, indent=indent, ensure_ascii=escaped)
    (tmp_path / "file").write_text(content, encoding="utf-8")
    found = [item[:2] for item in json_stream.items(tmp_path / "file", lists=["list"])]
    loaded = json.loads(content, parse_float=Decimal)
    assert found == [*(("list", value) for value in loaded["list"]), ("other", loaded["other"])]


@given(st.text('[]{}",:1e-. \nnul', max_size=12).map("[".__add__))
def test_streamed_json_refuses_what_the_standard_decoder_does(tmp_path, content):
    (tmp_path / "file").write_text(content)
    try:
        expected = json.loads(content, parse_float=Decimal)
    except ValueError:
        with pytest.raises(UserError):
            list(json_stream.items(tmp_path / "file"))
    else:
        assert [item[1] for item in json_stream.items(tmp_path / "file")] == expected


@given(st.text("aé \u2028\r\n"), st.sampled_from([4, 8, 12]), st.sampled_from(["utf-8", "utf-16", "utf-32"]))
def test_lines_equal_pythons_wherever_a_chunk_ends(tmp_path, monkeypatch, content, chunk, encoding):
    monkeypatch.setattr(text, "_CHUNK", chunk)
    (tmp_path / "file").write_bytes(content.encode(encoding))
    with open(tmp_path / "file", encoding=encoding) as file:
        assert list(text.lines(tmp_path / "file")) == [
            (n, line.rstrip("\n")) for n, line in enumerate(file, 1)
        ]


@pytest.mark.parametrize("indent", [None, 1])
def test_pythons_nan_spoils_only_its_own_value(tmp_path, indent):
    written = [{"bbox": [1, np.nan, -np.inf, np.nan], "area": np.inf, "caption": "NaN, to Infinity]"}, 2**70]
    (tmp_path / "file").write_text(json.dumps(written, indent=indent))
    expected = [written[0] | {"bbox": [1, None, None, None], "area": None}, 2**70]
    assert [item[1] for item in json_stream.items(tmp_path / "file")] == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("caption", ["é", "ÀÉ ñ ß", "“Go” ½ — €5", "5°C ±2", "犬", "एक आदमी", "😀😀", "Ã"])
def test_short_text_is_not_taken_for_another_encoding(tmp_path, caption, encoding):
    rows = ["image,caption", *[f"a.jpg,{caption}".encode(encoding, "replace").decode(encoding)] * 30]
    (tmp_path / "file").write_bytes("\n".join(rows).encode(encoding))
    assert [line for _, line in text.lines(tmp_path / "file")] == rows


def test_windows_1252_that_shows_only_late(tmp_path):
    (tmp_path / "file").write_bytes(b"plain\n" * 200_000 + "café €".encode("cp1252"))
    assert list(text.lines(tmp_path / "file"))[-1] == (200_001, "café €")


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_safe_pickle_reads_numpy_and_nothing_else(protocol):
    value = {
        "big": np.arange(6, dtype=">i4").reshape(2, 3).T,
        "scalar": np.float32(1.5),
        "text": np.array(["é"]),
    }
    np.testing.assert_equal(safe_pickle.loads(pickle.dumps(value, protocol), safe_pickle.NUMPY, "it"), value)
    with pytest.raises(UserError, match=r"numpy\.load, which could run code"):
        safe_pickle.loads(pickle.dumps(np.load, protocol), safe_pickle.NUMPY, "it")


GLOVE = 'the 0.1 -2 3e-1\n" 1 2 3\n. . . 9 9 9\n. 4 5 6\ncafé 7 8 9\n12 0 0 1\n'


def test_glove_plain_gzipped_and_zipped(tmp_path):
    (tmp_path / "plain").write_text("6 3\r\n" + GLOVE, encoding="utf-16")
    (tmp_path / "gzipped").write_bytes(gzip.compress(GLOVE.encode()))
    with zipfile.ZipFile(tmp_path / "zipped", "w") as archive:
        archive.writestr("3d.txt", GLOVE)
        archive.writestr("1d.txt", "the 5\n")
    expected = {'"': [1, 2, 3], ".": [4, 5, 6], "café": [7, 8, 9], "12": [0, 0, 1]}
    for name in ("plain", "gzipped", "zipped"):
        vectors = read_glove(tmp_path / name, [*expected, "absent"])
        assert {word: vector.tolist() for word, vector in vectors.items()} == expected
    assert read_glove(tmp_path / "zipped" / "1d.txt", ["the"])["the"].tolist() == [5]


@pytest.mark.parametrize("line", ["dog 1 2", "unwanted 1", "dog 1 nan 3", "dog 1 2 x", "dog 1 2 3 4"])
def test_a_bad_glove_line_is_named(line, tmp_path):
    (tmp_path / "glove").write_text(GLOVE + line, encoding="utf-8")
    with pytest.raises(UserError, match="glove, line 7"):
        read_glove(tmp_path / "glove", ["dog"])


@given(st.text("ab 1.e-\t\n", max_size=30))
def test_glove_raises_nothing_but_user_errors(tmp_path, content):
    (tmp_path / "glove").write_text(content)
    try:
        vectors = read_glove(tmp_path / "glove", ["a", "b", "1"])
    except UserError:
        return
    assert len({vector.shape for vector in vectors.values()}) <= 1


def test_the_real_glove_file(real_data):
    path = real_data / "formats" / "glove.6B.300d.sample.txt.gz"
    rows = [line.split(" ") for line in gzip.decompress(path.read_bytes()).decode().splitlines()]
    np.testing.assert_equal(
        read_glove(path, [row[0] for row in rows]), {row[0]: np.array(row[1:], np.float32) for row in rows}
    )
