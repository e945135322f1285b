import io
import random

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from endpoints.generation.images.decoding import read_header
from endpoints.http.errors import ApiError
from loaders.settings.limits import LimitSettings
from tests.support.pictures import declaring, saved

KINDS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
RED, GREY, WHITE = (200, 30, 30), (128, 128, 128), (255, 255, 255)
NOISE = Image.frombytes("RGB", (48, 32), random.Random(0).randbytes(48 * 32 * 3))

pytestmark = pytest.mark.filterwarnings(r"ignore:::PIL\.")


def read(content):
    return read_header(content, "image", LimitSettings())


def filled(mode, colour):
    return Image.new(mode, (24, 16), colour)


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        *(pytest.param(saved(filled("RGB", RED), kind), RED, id=kind) for kind in KINDS),
        pytest.param(saved(filled("RGB", RED), "JPEG", progressive=True), RED, id="progressive"),
        pytest.param(saved(filled("RGB", RED), "JPEG", exif=b"Exif\0\0damaged"), RED, id="damaged EXIF"),
        pytest.param(saved(filled("RGB", RED).convert("CMYK"), "JPEG"), RED, id="CMYK"),
        pytest.param(saved(filled("L", 128), "JPEG"), GREY, id="greyscale"),
        pytest.param(saved(filled("1", 1)), WHITE, id="1 bit"),
        pytest.param(saved(filled("I;16", 128 * 257)), GREY, id="16 bits"),
        pytest.param(saved(filled("RGBA", (0, 0, 0, 127))), GREY, id="alpha"),
        pytest.param(saved(filled("RGBA", (0, 0, 0, 0)), "WEBP"), WHITE, id="alpha in WebP"),
        pytest.param(saved(filled("LA", (0, 0))), WHITE, id="greyscale with alpha"),
        pytest.param(saved(filled("P", RED), "GIF", transparency=0), WHITE, id="transparent index"),
        pytest.param(saved(filled("RGB", RED), transparency=RED), WHITE, id="transparent colour"),
        *(
            pytest.param(
                saved(filled("RGB", RED), kind, save_all=True, append_images=[filled("RGB", GREY)]),
                RED,
                id=f"frames in {kind}",
            )
            for kind in ("GIF", "PNG", "WEBP", "MPO")
        ),
    ],
)
def test_a_file_reads_as_a_viewer_shows_it(content, colour):
    image = (file := read(content)).decode()
    assert (image.mode, image.size, file.size) == ("RGB", (24, 16), (24, 16))
    np.testing.assert_allclose(image.getpixel((5, 5)), colour, atol=3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_an_image_upright(kind, orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    file = read(content := saved(NOISE, kind, exif=exif))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert (file.size, file.decode().tobytes()) == (expected.size, expected.tobytes())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("side", [12_000, 16_000])
def test_the_header_alone_refuses_a_huge_image(kind, side):
    with pytest.raises(ApiError, match=r"image has .* pixels: limits.max_image_megapixels is 128"):
        read(declaring(side, side, kind))


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_off_is_refused(kind):
    content = saved(NOISE, kind)
    with pytest.raises(ApiError, match="image is a damaged or incomplete image"):
        read(content[: len(content) * 3 // 4]).decode()


@pytest.mark.parametrize("content", [b"", b"<svg/>", b"%PDF-1.7", saved(NOISE, "TIFF"), saved(NOISE, "EPS")])
def test_other_files_are_refused(content):
    with pytest.raises(ApiError, match="image is not a PNG, JPEG, WebP, GIF or BMP image"):
        read(content)


def test_a_jpeg_that_repeats_its_scans_is_refused():
    content = saved(filled("L", 0), "JPEG", progressive=True)
    with pytest.raises(ApiError, match="more than 1000 scans"):
        read(content[:-2] + content[content.rindex(b"\xff\xda") : -2] * 1000 + content[-2:])


@pytest.mark.parametrize("kind", KINDS)
def test_any_damage_gives_an_image_of_the_announced_size_or_a_400(kind):
    generator, sound, refused = random.Random(0), saved(NOISE, kind), 0
    for _ in range(200):
        content = bytearray(sound)
        content[generator.randrange(generator.choice([40, len(content)]))] = generator.randrange(256)
        try:
            file = read_header(bytes(content), "image", LimitSettings(max_image_megapixels=1))
            assert file.decode().size == file.size
        except ApiError as error:
            refused += error.status == 400
    assert 0 < refused < 200
