import io
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from reformer_jax import UserError
from reformer_jax.formats.photo_files import find_photos, names_photos
from reformer_jax.formats.photos import read_photo
from tests.detector.tiny_detr import picture

JUNK = [
    ".thumbnails/1.png",
    "@eaDir/1.png/SYNOPHOTO_THUMB_M.jpg",
    "__MACOSX/x.png",
    "a/._1.png",
    "#recycle/3.png",
]


def saved(folder, *names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed).save(folder / name, "PNG")
    return folder


def seeds(photos):
    known = {picture(seed).tobytes(): seed for seed in range(9)}
    return {photo.id: known[read_photo(photo).tobytes()] for photo in photos}


def test_folders_expand_in_order_with_each_photo_once(tmp_path):
    saved(tmp_path, "b.JPG", "a/no_suffix", *JUNK)
    picture().save(tmp_path / "b.NEF", "TIFF")
    (tmp_path / "damaged.png").touch()
    (tmp_path / "notes.txt").write_text("BMW 3, no picture")
    (tmp_path / "download.zip").touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    found = find_photos([tmp_path, tmp_path / "b.JPG"])
    assert [photo.path for photo in found] == [
        tmp_path / name for name in ("a/no_suffix", "b.JPG", "damaged.png")
    ]
    assert [photo.id for photo in found] == ["no_suffix", "b.JPG", "damaged.png"]


@pytest.mark.parametrize(
    ("names", "ids"),
    [
        (["a/1.png", "b/1.png", "b/2.png"], ["a/1.png", "b/1.png", "b/2.png"]),
        (["1.png", "b/1.png"], ["1.png", "b/1.png"]),
        (["a/x/1.png", "b/x/1.png"], ["a/x/1.png", "b/x/1.png"]),
        (["home/ann/a/1.png", "disk/b/1.png"], ["a/1.png", "b/1.png"]),
    ],
)
def test_equal_names_get_the_folders_that_tell_them_apart(tmp_path, names, ids):
    saved(tmp_path, *names)
    for given in ([tmp_path], [tmp_path / name for name in names], find_photos([tmp_path])):
        assert seeds(find_photos(given)) == {name: seed for seed, name in enumerate(ids)}


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_gives_what_its_folder_does(tmp_path, kind):
    folder = saved(tmp_path / "in", "a/1.png", "b/1.png", "b/café.PNG", *JUNK)
    archive = tmp_path / shutil.make_archive(tmp_path / "out/photos", kind, folder)
    assert names_photos(archive)
    for given in (archive, archive.parent):
        assert seeds(find_photos([given])[::-1]) == {"a/1.png": 0, "b/1.png": 1, "b/café.PNG": 2}
    archive.write_bytes(archive.read_bytes()[:300])
    with pytest.raises(UserError, match=r"photos\..*Download it again"):
        find_photos([archive])


def test_a_damaged_member_is_named_and_the_others_are_read(tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as file:
        for name in ("0.png", "1.png"):
            file.write(saved(tmp_path, "0.png", "1.png") / name, name)
    archive.write_bytes(archive.read_bytes()[:60] + bytes(40) + archive.read_bytes()[100:])
    damaged, whole = find_photos([archive])
    with pytest.raises(UserError, match=r"a\.zip/0\.png"):
        read_photo(damaged)
    assert seeds([whole]) == {"1.png": 1}


def test_shards_of_a_table_give_each_photograph_once(tmp_path):
    def held(seed):
        picture(seed).save(content := io.BytesIO(), "PNG")
        return {"bytes": content.getvalue(), "path": f"{seed}.png"}

    for shard, rows in enumerate([(0, 0, 1), (1, 2)]):
        table = pyarrow.table({"image": list(map(held, rows)), "text": ["a caption"] * len(rows)})
        pyarrow.parquet.write_table(table, tmp_path / f"train-{shard}.parquet")
    assert seeds(find_photos([tmp_path])) == {"0.png": 0, "1.png": 1, "2.png": 2}


def test_what_holds_no_photographs_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no photographs"):
        find_photos([tmp_path])
    with pytest.raises(UserError, match="absent does not exist"):
        find_photos([tmp_path / "absent"])
    np.save(tmp_path / "a.npy", [1])
    with tarfile.open(archive := tmp_path / "a.tar", "w") as file:
        file.add(tmp_path / "a.npy")
    assert not names_photos(archive)
