import contextlib
import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from reformer_jax import UserError
from reformer_jax.formats.photos import is_photo, photo_size, read_photo
from tests.detector.tiny_detr import picture

FORMATS = ["JPEG", "PNG", "WEBP"]
RGB = np.asarray(picture())
GREY = np.asarray(picture().convert("L"))


def encoded(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("photos") / "upload.bin"

    def read_bytes(content):
        path.write_bytes(content)
        return read_photo(path)

    return read_bytes


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", mode) for mode in ("RGB", "L", "CMYK")]
    + [("PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P")]
    + [("WEBP", "RGB"), ("TIFF", "RGB"), ("TIFF", "CMYK"), ("BMP", "RGB"), ("GIF", "P")],
)
def test_every_mode_keeps_its_colours(read, kind, mode):
    image = picture().quantize() if mode == "P" else picture().convert(mode)
    found = read(
        encoded(image, kind, **{"JPEG": {"quality": 100, "subsampling": 0}}.get(kind, {"lossless": True}))
    )
    assert found.mode == "RGB"
    assert np.abs(np.asarray(found, int) - (GREY[..., None] if mode[0] == "L" else RGB)).max() <= 3


def test_16_bit_grey_is_scaled_not_clipped(read):
    found = read(encoded(Image.fromarray(GREY.astype(np.uint16) * 257), "PNG"))
    np.testing.assert_array_equal(np.asarray(found)[..., 0], GREY)


@pytest.mark.parametrize(
    ("mode", "options"),
    [("RGBA", {}), ("LA", {}), ("RGB", {"transparency": (0, 0, 0)})]
    + [(mode, {"transparency": 0}) for mode in ("P", "L", "I;16")],
)
def test_transparent_is_white(read, mode, options):
    assert (np.asarray(read(encoded(Image.new(mode, (2, 2)), "PNG", **options))) == 255).all()


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_the_picture_once(read, kind, orientation):
    content = encoded(picture(), kind, exif=oriented(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert (expected.size == (64, 96)) == (5 <= orientation <= 8)
    for found in (read(content), read_photo(read(content)), read_photo(Image.open(io.BytesIO(content)))):
        np.testing.assert_array_equal(found, expected)


def test_callers_image_is_left_alone():
    image = Image.open(io.BytesIO(encoded(picture(), "JPEG", exif=oriented(1))))
    assert read_photo(image) is not image
    assert "exif" in image.info


@pytest.mark.parametrize("kind", FORMATS)
def test_unreadable_exif_is_no_damage(read, kind):
    assert read(encoded(picture(), kind, exif=b"Exif\0\0nonsense")).size == (96, 64)


@pytest.mark.parametrize(
    "same",
    [
        GREY,
        GREY[..., None],
        GREY / 255,
        GREY.astype(np.int64),
        GREY.astype(np.uint16) * 257,
        np.stack([GREY] * 3, axis=-1),
        Image.fromarray(GREY.astype(np.int32)),
        Image.fromarray(GREY.astype(np.float32) / 255),
    ],
)
def test_pictures_in_memory(same):
    np.testing.assert_array_equal(np.asarray(read_photo(same))[..., 1], GREY)


@pytest.mark.parametrize(
    "bad", [RGB.transpose(2, 0, 1), RGB[None], RGB[:0], RGB * 1.0, RGB * np.nan, None, Image.new("L", (0, 3))]
)
def test_what_is_no_picture_is_refused(bad):
    with pytest.raises(UserError):
        read_photo(bad)


@pytest.mark.parametrize("kind", [*FORMATS, "TIFF", "GIF", "BMP", "AVIF", "HEIF"])
@pytest.mark.parametrize("share", [0, 0.1, 0.7])
def test_cut_off_file_is_named(read, kind, share):
    content = encoded(picture(), kind)
    with pytest.raises(UserError, match=r"upload\.bin"):
        read(content[: int(len(content) * share)])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [*FORMATS, "AVIF", "HEIF"])
@given(st.lists(st.tuples(st.integers(0, 150), st.integers(0, 255)), min_size=1, max_size=4))
def test_changed_bytes_raise_nothing_but_user_errors(read, kind, changes):
    content = bytearray(encoded(picture(), kind, exif=oriented(6).tobytes()))
    for position, value in changes:
        content[position] = value
    with contextlib.suppress(UserError):
        assert read(content).mode == "RGB"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [16_000, 60_000])
def test_pixel_limit_is_applied_to_the_header(read, side):
    content = encoded(picture(), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    with pytest.raises(UserError, match="more than 250 million pixels"):
        read(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_200_megapixels_are_read_and_pillows_limit_stays(read, kind):
    limit, options = Image.MAX_IMAGE_PIXELS, {"compression": "packbits"}
    assert read(encoded(Image.new("L", (16320, 12240)), kind, **options)).size == (16320, 12240)
    assert limit == Image.MAX_IMAGE_PIXELS


def test_photos_are_known_by_content(tmp_path):
    for kind in [*FORMATS, "TIFF", "GIF", "BMP", "AVIF", "HEIF"]:
        (tmp_path / kind).write_bytes(encoded(picture(), kind))
        assert is_photo(tmp_path / kind)
    (tmp_path / "sound.jpg").write_bytes(b"RIFF0000WAVE")
    assert not any(map(is_photo, [tmp_path / "sound.jpg", tmp_path, tmp_path / "absent.jpg"]))


def test_a_raw_file_is_not_taken_for_its_preview(tmp_path):
    picture().save(tmp_path / "a.dng", "TIFF")
    with pytest.raises(UserError, match="raw file"):
        read_photo(tmp_path / "a.dng")


def linear_profile():
    """sRGB's primaries, with levels in proportion to light."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    start = profile.index(b"para")
    return profile[:start] + b"curv" + bytes(8) + profile[start + 12 :]


@pytest.mark.parametrize(
    ("kind", "mode"), [("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("TIFF", "RGB"), ("WEBP", "RGB")]
)
def test_a_colour_profile_is_applied_once(read, kind, mode):
    image = picture().quantize() if mode == "P" else picture().convert(mode)
    light = np.asarray(image.convert("RGB")) / 255
    expected = 255 * np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    found = read(encoded(image, kind, icc_profile=linear_profile(), lossless=True))
    np.testing.assert_allclose(read_photo(found), expected, atol=2)


def test_srgb_and_a_damaged_profile_change_nothing(read):
    for profile in (ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"nonsense"):
        np.testing.assert_array_equal(read(encoded(picture(), "PNG", icc_profile=profile)), RGB)


@pytest.mark.parametrize("kind", [*FORMATS, "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_the_size_is_that_of_the_upright_picture(tmp_path, kind, orientation):
    picture().save(path := tmp_path / "a", kind, exif=oriented(orientation).tobytes())
    expected = picture().rotate({1: 0, 3: 180, 6: -90}[orientation], expand=True)
    assert photo_size(path) == expected.size
    assert np.abs(np.asarray(read_photo(path), int) - expected).mean() < 8
    assert kind == "HEIF" or photo_size(path, upright=False) == (96, 64)  # Its decoder does the turning.
