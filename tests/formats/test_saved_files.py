"""Files as people save them give the same scenes as clean ones."""

import csv
import gzip
import io
import tarfile
import unicodedata
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax import UserError
from reformer_jax.data.example import encode
from tests.formats import files
from tests.formats.scenes import read_captions


def zipped(text):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("__MACOSX/._data", "junk")
        archive.writestr("data", text)
    return buffer.getvalue()


SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "zip": zipped,
}


@pytest.mark.parametrize("save", SAVED)
def test_every_text_format_in_every_encoding(save, tmp_path, images, join):
    layouts = [
        files.ten_columns,
        files.oscar,
        files.scene_file,
        files.coco_results,
        files.visual_genome,
        files.vrd,
    ]
    tables = [files.caption_csv, files.flickr_tokens, files.karpathy, files.caption_columns] * 2
    for layout, captions in zip(layouts, tables, strict=False):
        folder = tmp_path / f"my données {layout.__name__}"
        folder.mkdir()
        options = layout(folder, images) | {"captions": captions(folder, images)}
        options["splits"] = {"train": files.write(folder / "list", "".join(f"{i.id}\n" for i in images))}
        clean = list(map(encode, join(**options)))
        for path in folder.iterdir():
            if path.suffix != ".npy":
                path.write_bytes(SAVED[save](path.read_text(encoding="utf-8")))
        assert list(map(encode, join(**options))) == clean


@pytest.mark.parametrize(
    "text",
    [
        'image,caption\na.jpg,"Dogs, two"\nb.jpg,犬 Собака\n',
        "Captions, May export\n\nIMAGE_NAME;Notes;Caption\na.jpg;x;Dogs, two\n;;\nb.jpg;;犬 Собака\n",
        'sep=,\n"Caption", "File name",\n"Dogs, two", "a.jpg",\n犬 Собака, b.jpg,\n',
        "image_name| comment_number| comment\na.jpg| 0| Dogs, two\nb.jpg| 0| 犬 Собака\n",
        "Bild;Beschreibung\na.jpg;Dogs, two\nb.jpg;犬 Собака\n",
        "a.jpg\tDogs, two\nb.jpg\t犬 Собака\n",
        'a.jpg#0,"Dogs, two"\nb.jpg#0,犬 Собака\n',
        'Tokens\na.jpg#0\t"Dogs, two"\nb.jpg#12 犬 Собака\n',
        'image,caption\na.jpg,"Dogs, two"\nimage,caption\nb.jpg,犬 Собака\n',
    ],
)
def test_caption_tables(text, tmp_path):
    expected = [("a.jpg", "Dogs, two"), ("b.jpg", "犬 Собака")]
    assert list(read_captions(files.write(tmp_path / "table", text))) == expected


CAPTION = st.text(st.sampled_from("ab é犬,;|\t\n\"'"), min_size=1).map(str.strip).filter(bool)


@given(st.lists(CAPTION, min_size=1, max_size=5), st.sampled_from(",;\t"), st.booleans())
def test_whatever_the_csv_module_writes_is_read_back(tmp_path, captions, delimiter, quote_all):
    rows = [(f"{index}.jpg", caption) for index, caption in enumerate(captions)]
    with open(tmp_path / "table", "w", newline="", encoding="utf-8") as file:
        quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("image", "caption"), *rows])
    assert list(read_captions(tmp_path / "table")) == rows


def test_quotes_in_unquoted_formats_are_text(tmp_path):
    captions = ['"Stop" says the sign', '"Never closed', 'A 12" record', '" Go " and " stop "']
    tokens = files.tsv(tmp_path / "tokens", ((f"a.jpg#{n}", caption) for n, caption in enumerate(captions)))
    table = files.tsv(
        tmp_path / "table", [("image", "caption"), *(("a.jpg", caption) for caption in captions)]
    )
    for path in (tokens, table):
        assert [caption for _, caption in read_captions(path)] == captions


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"image,caption\na.jpg,Dogs, two\n", "line 2, image 'a.jpg': the row has 3 cells.*quotes"),
        (b'image,caption\na.jpg,"Open\nb.jpg,A 12"\n', "line 2: .*not closed"),
        (b"image,caption\n,A dog\n", "line 2: the row names no image"),
        (b"a.jpg,cat,A cat\n", "header"),
        ("image,caption\na.jpg,Собака\n".encode("cp1251"), "line 2 .*save it as UTF-8"),
        ("image,caption\na.jpg,café\n".encode() + "b.jpg,café\n".encode("cp1252"), "line 2 .*mixes"),
    ],
)
def test_what_is_ambiguous_names_its_cause(content, message, tmp_path):
    (tmp_path / "table").write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(read_captions(tmp_path / "table"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("caption", ["A cat", "A café"])
@pytest.mark.parametrize("line", [1, 3, 3000])
@pytest.mark.parametrize("stray", ["\0", "\0\0", "\0x\0"], ids=["one", "two", "apart"])
def test_a_stray_nul_is_named_with_its_line(encoding, caption, line, stray, tmp_path):
    rows = ["image,caption", *(f"{number}.jpg,{caption}" for number in range(line + 1))]
    rows[line - 1] += stray
    (tmp_path / "table").write_bytes("\r\n".join(rows).encode(encoding))
    with pytest.raises(UserError, match=f"table, line {line} holds a NUL"):
        list(read_captions(tmp_path / "table"))


def test_a_tar_file_is_called_an_archive(tmp_path):
    with tarfile.open(tmp_path / "archive", "w") as archive:
        archive.add(files.write(tmp_path / "captions.csv", "image,caption\na.jpg,A cat\n"), "captions.csv")
    with pytest.raises(UserError, match=r"binary.*unpack it"):
        list(read_captions(tmp_path / "archive"))


@pytest.mark.parametrize("rows", ["image,split\na.jpg,fold1\n", "a.jpg\tValid\nb.jpg\ttest\n"])
def test_a_table_of_splits_is_not_taken_for_captions(rows, tmp_path, join):
    (tmp_path / "table").write_text(rows)
    with pytest.raises(UserError, match="a table, with no captions in it"):
        list(join(captions=tmp_path / "table"))


def test_a_tsv_with_a_title_a_header_and_semicolons(tmp_path, images, join):
    (path,) = files.six_columns(tmp_path, images)["regions"]
    clean = list(map(encode, join(regions=path)))
    rows = path.read_text().replace("\t", ";")
    files.write(path, "Features 2024\nIMAGE_ID;image_w;image_h;num_boxes;boxes;features\n" + rows)
    assert list(map(encode, join(regions=path))) == clean
