import numpy as np
import pytest
from PIL import Image

from hamtorch.io.patterns import read_patterns

TABLE = [[1, 0, 1, 1], [0, 0, 1, 0], [1, 1, 0, 0]]
CLEAN = "1,0,1,1\n0,0,1,0\n1,1,0,0\n"
SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", " , "),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "title and header": "My 3 patterns, 2024\n\nA,B,C,D\n" + CLEAN,
    "title over spaces": "Set 12\n" + CLEAN.replace(",", " "),
    "numbered header": "0,1,2,3\n" + CLEAN,
    "pandas index": ",0,1,2,3\n0,1,0,1,1\n1,0,0,1,0\n2,1,1,0,0\n",
    "label column": "label,a,b,c,d\n1,1,0,1,1\n1,0,0,1,0\n0,1,1,0,0\n",
    "named rows": "x,1,0,1,1\ny,0,0,1,0\nz,1,1,0,0\n",
    "decimal commas": CLEAN.replace(",", ";").replace("1", "1,0"),
    "words": CLEAN.replace("1", "TRUE").replace("0", "false"),
    "quoted": CLEAN.replace("1", '"1"'),
    "margins": "".join(f",{line},\n" for line in CLEAN.split()),
    "fenced": f"```csv\n{CLEAN}```\n",
    "row commented out": CLEAN + "#1,1,1,1\n#TODO more\n",
    "comment": "# saved by numpy\n" + CLEAN.replace("1", "1.0e+00"),
}


@pytest.mark.parametrize("form", SAVED)
def test_text_as_people_save_it(form, tmp_path):
    (tmp_path / "p.csv").write_bytes(SAVED[form].encode())
    assert read_patterns(tmp_path / "p.csv").values.tolist() == TABLE


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"a,b\n", "no rows of numbers"),
        (b"1,0,1\n1,0\n", "ragged: line 2 has 2 values, but line 1 has 3"),
        (b"nan,0,1\n1,0,1\n", "line 1, column 1: 'nan' is NaN"),
        (b"1,x,1\n1,0,1\n", "line 1, column 2: 'x' is not a number"),
        (b"1,0,1\n#N/A,0,1\n", "line 2, column 1: '#N/A' is not a number"),
        (b"#DIV/0!;#DIV/0!;1\n1;0;1\n", "line 1, column 1: '#DIV/0!' is not a number"),
        (b"NA NA NA\n1 0 1\n", "line 1, column 1: 'NA' is not a number"),
        (b"1,0,1\n1,,1\n", "line 2, column 2: an empty cell"),
        (b"0,1,2\n2,2,0\n", "could be a header or a pattern"),
        (b"1;1,000\n0;2\n", "'1,000' is not a number"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_faulty_text_names_the_cause(content, cause, tmp_path):
    (tmp_path / "p.txt").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_patterns(tmp_path / "p.txt")


@pytest.mark.parametrize("dtype", [bool, np.uint8, ">i4", np.uint16, np.float16])
def test_arrays_of_any_dtype_and_order(dtype, tmp_path):
    np.save(tmp_path / "p.npy", np.asfortranarray(np.array(TABLE, dtype).reshape(3, 2, 2)))
    assert read_patterns(tmp_path / "p.npy").values.flatten(1).tolist() == TABLE


def test_faulty_arrays_name_the_cause(tmp_path, monkeypatch):
    path = tmp_path / "p.npy"
    for array, cause in [
        (np.array([[print]]), "not a whole .npy"),
        (np.array([[1, np.nan]]), "NaN"),
        (np.ones((0, 3)), "empty"),
    ]:
        np.save(path, array)
        with pytest.raises(ValueError, match=cause):
            read_patterns(path)
    np.save(path, np.ones((9, 9)))
    monkeypatch.setattr("hamtorch.io.patterns.MAX_VALUES", 80)
    with pytest.raises(ValueError, match="past the limit"):
        read_patterns(path)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"not a whole \.npy"):
        read_patterns(path)


def test_every_kind_of_image_gives_the_same_greys(tmp_path):
    grey = np.kron(np.array([[0, 255, 0], [255, 255, 0]], np.uint8), np.ones((8, 8), np.uint8))
    image, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 3
    image.save(tmp_path / "1.png")
    image.convert("RGB").save(tmp_path / "2.PNG")
    image.convert("P").save(tmp_path / "3.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "4.png")
    Image.fromarray(np.dstack([0 * grey] * 3 + [255 - grey])).save(tmp_path / "5.png")
    Image.fromarray(np.dstack([0 * grey + 255] * 3 + [grey])).save(tmp_path / "6.png")
    image.rotate(180).save(tmp_path / "10.JPG", exif=turned)
    for stray in ("Thumbs.db", "notes.txt", "._1.png"):
        (tmp_path / stray).write_text("not an image")
    found = read_patterns(tmp_path)
    assert [path.stem for path in found.images] == ["1", "2", "3", "4", "5", "6", "10"]
    assert found.values.tolist() == [grey.tolist()] * 7


def test_sixteen_bits_are_scaled_not_clipped(tmp_path):
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save(tmp_path / "a.png")
    assert read_patterns(tmp_path).values.tolist() == [[[0, 100, 255]]]


def test_faulty_folders_name_the_cause(tmp_path):
    with pytest.raises(ValueError, match="no PNG or JPEG"):
        read_patterns(tmp_path)
    Image.new("L", (4, 3)).save(tmp_path / "a.png")
    Image.new("L", (5, 5)).save(tmp_path / "b.png")
    with pytest.raises(ValueError, match=r"a\.png is 4x3 but b\.png is 5x5"):
        read_patterns(tmp_path)
    assert read_patterns(tmp_path, (2, 6)).values.shape == (2, 2, 6)
    (tmp_path / "b.png").write_bytes(b"\x89PNG")
    with pytest.raises(ValueError, match=r"b\.png is not a readable"):
        read_patterns(tmp_path)


@pytest.mark.parametrize("white", [1, 255, 1023, 4095, 65535])
def test_16_bit_images_that_use_only_their_low_bits(white, tmp_path):
    for number, row in enumerate(TABLE):
        Image.fromarray(white * np.array([row], np.uint16)).save(tmp_path / f"{number}.png")
    assert (read_patterns(tmp_path).values.flatten(1) / 255).tolist() == TABLE
