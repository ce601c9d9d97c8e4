import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

import hamtorch as ham

GREY = np.kron(np.array([[0, 255, 0], [255, 255, 0]], np.uint8), np.ones((8, 8), np.uint8))
COLOUR = np.random.default_rng(0).integers(0, 256, (16, 24, 3), dtype=np.uint8)


def icon(colour, shift=0):
    return Image.fromarray(np.dstack([*(0 * GREY + each for each in colour), np.roll(GREY, shift)]))


def deep_colour_png(pixels):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, 2, 0, 0, 0)
    parts = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + parts


def test_every_kind_of_picture_gives_the_same_greys(tmp_path):
    image, turned = Image.fromarray(GREY), Image.Exif()
    turned[0x0112] = 6
    (tmp_path / "more").mkdir()
    image.save(tmp_path / "1.png")
    image.save(tmp_path / "1.bmp")
    image.convert("RGB").save(tmp_path / "2.PNG")
    image.convert("P").save(tmp_path / "3.gif")
    image.save(tmp_path / "4.webp", lossless=True)
    image.convert("RGBA").save(tmp_path / "5.png")
    image.convert("1").save(tmp_path / "more" / "6.pbm")
    image.rotate(90, expand=True).save(tmp_path / "10.JPG", exif=turned)
    image.rotate(90, expand=True).save(tmp_path / "11.tiff", exif=turned)
    for stray in ("Thumbs.db", "notes.txt", "._1.png"):
        (tmp_path / stray).write_text("not a picture")
    found = ham.read_patterns(tmp_path)
    assert found.names == ("1.bmp", "1.png", "2", "3", "4", "5", "10", "11", "more/6")
    assert found.values.tolist() == [GREY.tolist()] * 9
    assert found.left_out == ("._1.png", "notes.txt", "Thumbs.db")


def test_colour_and_faint_greys_are_kept(tmp_path):
    Image.fromarray(COLOUR).save(tmp_path / "a.png")
    Image.fromarray(faint := 240 + GREY // 25).save(tmp_path / "b.png")
    found = ham.read_patterns(tmp_path)
    assert found.values.tolist() == [COLOUR.tolist(), np.dstack([faint] * 3).tolist()]
    with pytest.raises(ValueError, match="'b' would be blank"):
        ham.read_patterns(tmp_path, grey=True).on_levels(2)


def test_transparency_is_white_unless_a_picture_would_vanish(tmp_path):
    colours = [(200, 0, 0), (0, 0, 0), (255, 255, 255)]
    for number, colour in enumerate(colours[:2]):
        icon(colour).save(tmp_path / f"{number}.png")
    assert (ham.read_patterns(tmp_path).values[:, GREY == 0] == 255).all()
    icon(colours[2]).save(tmp_path / "2.png")
    with pytest.raises(ValueError, match=r"2 would vanish .* background=128"):
        ham.read_patterns(tmp_path)
    values = ham.read_patterns(tmp_path, background=128).values.numpy()
    assert (values[:, GREY == 0] == 128).all()
    assert values[:, 0, 8].tolist() == list(map(list, colours))


def test_probes_follow_what_a_memory_of_format_2_kept_of_its_pictures(tmp_path):
    deep = 4095 * (GREY // 255).astype(np.uint16)
    memory = ham.store(deep[None], hidden=True)
    memory.settings["pictures"] = {"white": 4095, "background": 0}
    Image.fromarray(deep).save(tmp_path / "deep.png")
    Image.fromarray(GREY).save(tmp_path / "shallow.png")
    icon((255, 255, 255)).save(tmp_path / "transparent.png")
    assert ham.read_patterns(tmp_path, like=memory).values.tolist() == [deep.tolist()] * 3


def test_every_page_is_a_pattern(tmp_path):
    pages = [Image.fromarray(np.roll(GREY, shift)) for shift in range(3)]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    found = ham.read_patterns(tmp_path / "a.tif")
    assert found.values.tolist() == [np.asarray(page).tolist() for page in pages]
    assert found.names == ("a-1", "a-2", "a-3")


@pytest.mark.parametrize("white", [1023, 4095, 65535])
def test_deep_greys_keep_their_levels_unless_asked(white, tmp_path):
    row = [0, 1, 2, white // 3, white]
    Image.fromarray(np.array([row], np.uint16)).save(tmp_path / "a.png")
    assert ham.read_patterns(tmp_path).values.tolist() == [[row]]
    assert ("white=" in ham.read_patterns(tmp_path).summary()) == (white < 65535)
    assert ham.read_patterns(tmp_path, depth=8).values[0, 0, -1] == round(white / 257)
    assert ham.read_patterns(tmp_path, depth=8, white=white).values.tolist() == [
        [[0, 0, 0, 85, 255]]
    ]
    Image.fromarray(np.array([[0, 0, 0, 255, 85]], np.uint8)).save(tmp_path / "b.png")
    assert ham.read_patterns(tmp_path, white=white).values[1].tolist() == [
        [0, 0, 0, white, white // 3]
    ]


@pytest.mark.parametrize("white", [1, 15, 100, 255, 1000, 65535])
@pytest.mark.parametrize("plain", [False, True])
def test_a_pgm_gives_the_values_that_it_stores(white, plain, tmp_path):
    row = np.linspace(0, white, min(white + 1, 2000)).astype("u1" if white < 256 else ">u2")
    data = " ".join(map(str, row)).encode() if plain else row.tobytes()
    (tmp_path / "a.pgm").write_bytes(b"P%d %d 1 %d\n" % (2 if plain else 5, len(row), white) + data)
    assert ham.read_patterns(tmp_path).values.tolist() == [[row.tolist()]]


def tiff(pixels, **changed):
    """An uncompressed TIFF of one row, in layouts that Pillow does not write."""
    bands, kind = pixels.shape[1], {"u": 1, "i": 2, "f": 3}[pixels.dtype.kind]
    tags = {"ImageWidth": len(pixels), "ImageLength": 1, "BitsPerSample": 8 * pixels.itemsize}
    tags |= {"PhotometricInterpretation": 1 + (bands > 1), "SamplesPerPixel": bands}
    tags |= {"SampleFormat": kind, "StripOffsets": 8, "StripByteCounts": pixels.nbytes} | changed
    entries = sorted((ExifTags.Base[name], 3, 1, value) for name, value in tags.items())
    directory = b"".join(struct.pack("<HHII", *entry) for entry in entries) + bytes(4)
    start = struct.pack("<2sHI", b"II", 42, 8 + pixels.nbytes)
    return start + pixels.tobytes() + struct.pack("<H", len(entries)) + directory


@pytest.mark.parametrize(
    ("dtype", "bands", "tags", "cause"),
    [
        *((dtype, 1, {}, None) for dtype in ("u1", "<u2", "<i2", "<i4", "<f4")),
        ("i1", 1, {}, "signed bytes"),
        ("<u4", 1, {}, "unsigned 32-bit"),
        ("u1", 4, {"ExtraSamples": 0}, "a band that is no colour"),
        ("<u2", 3, {"PlanarConfiguration": 2}, "planes of 16-bit"),
        ("<u2", 1, {"PhotometricInterpretation": 0}, "white as 0"),
    ],
)
def test_a_tiff_gives_the_values_that_it_stores_or_is_refused(dtype, bands, tags, cause, tmp_path):
    pixels = (257 * np.arange(-4, 4 * bands - 4)).astype(dtype).reshape(4, bands)
    (tmp_path / "a.tif").write_bytes(tiff(pixels, **tags))
    if cause is None:
        assert ham.read_patterns(tmp_path).values.tolist() == [pixels.T.tolist()]
    else:
        with pytest.raises(ValueError, match=cause):
            ham.read_patterns(tmp_path, depth=8)


def test_deep_colour_is_never_cut_unasked_or_merged(tmp_path):
    (tmp_path / "a.png").write_bytes(deep_colour_png(257 * COLOUR.astype(int)))
    with pytest.raises(ValueError, match="depth=8"):
        ham.read_patterns(tmp_path)
    assert ham.read_patterns(tmp_path, depth=8).values.tolist() == [COLOUR.tolist()]
    (tmp_path / "b.png").write_bytes(deep_colour_png(256 * COLOUR.astype(int)))
    with pytest.raises(ValueError, match="'a' and 'b' differ, but would be the same"):
        ham.read_patterns(tmp_path, depth=8)


def test_a_turned_jpeg_whose_resolution_is_text(tmp_path):
    tags = [(0x0112, 3, 1, b"\3\0\0\0"), (0x011A, 2, 3, b"72\0\0"), (0x0128, 3, 1, b"\2\0\0\0")]
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    exif = b"Exif\0\0II*\0\x08\0\0\0\3\0" + entries + bytes(4)
    Image.fromarray(GREY).rotate(180).save(tmp_path / "a.jpg", exif=exif)
    assert ham.read_patterns(tmp_path).values.tolist() == [GREY.tolist()]


def test_faulty_folders_name_the_cause(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="no pictures"):
        ham.read_patterns(tmp_path)
    Image.new("L", (4, 3)).save(tmp_path / "a.png")
    Image.new("L", (5, 5), 9).save(tmp_path / "b.png")
    with pytest.raises(ValueError, match="a is 4x3 but b is 5x5; resize them all with size="):
        ham.read_patterns(tmp_path)
    assert ham.read_patterns(tmp_path, size="6x2").values.shape == (2, 2, 6)
    Image.fromarray(np.array([[8, 10]], np.uint8)).save(tmp_path / "c.png")
    with pytest.raises(ValueError, match="'b' and 'c' differ, but would be the same"):
        ham.read_patterns(tmp_path, size=1)
    with pytest.raises(ValueError, match="past the limit"):
        ham.read_patterns(tmp_path, size=10**4)
    (tmp_path / "b.png").write_bytes(b"\x89PNG")
    with pytest.raises(ValueError, match=r"b\.png is not a readable"):
        ham.read_patterns(tmp_path)


@pytest.mark.parametrize("shape", [(2, 3), (6,), (2, 3, 3), (3, 2, 3 + 1)])
def test_probe_pictures_take_the_shape_and_values_of_the_memory(shape, tmp_path):
    height, width = (2, 4) if shape == (3, 2, 4) else (2, 3)
    bits = np.arange(height * width).reshape(height, width) % 3 == 0
    image = Image.fromarray(255 * bits.astype(np.uint8))
    image.resize((width, height) if shape == (6,) else (4 * width, 4 * height), 0).save(
        tmp_path / "a.png"
    )
    expected = (
        np.broadcast_to(bits[..., None] if shape == (2, 3, 3) else bits, shape)
        if len(shape) > 1
        else bits.ravel()
    )
    memory = ham.AssociativeMemory.from_patterns(np.where(expected, 1, -1)[None])
    assert ham.read_patterns(tmp_path, like=memory).values.tolist() == memory.patterns.tolist()
