import json
import re
import zipfile

import numpy as np
import openpyxl
import pytest

import hamtorch as ham

TABLE = [[1, 0, 1, 1], [0, 0, 1, 0], [1, 1, 0, 0]]
CLEAN = "1,0,1,1\n0,0,1,0\n1,1,0,0\n"
NAMED = "x,1,0,1,1\ny,0,0,1,0\nz,1,1,0,0\n"
SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", " , "),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n") + "\x1a",
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "title and header": "My 3 patterns, 2024\n\nA,B,C,D\n" + CLEAN,
    "title over spaces": "Set one of 12\n" + CLEAN.replace(",", " "),
    "sizes": "3 4\n" + CLEAN.replace(",", " "),
    "numbered header": "0,1,2,3\n" + CLEAN,
    "units": "a,b,c,d\n-,-,-,-\n" + CLEAN,
    "repeated header": "a,b,c,d\n1,0,1,1\na,b,c,d\n0,0,1,0\n1,1,0,0\n",
    "count": "3\n" + CLEAN,
    "remarks": CLEAN.replace("\n", "  # a letter\n"),
    "footer": CLEAN + "Source: the lab\n",
    "pandas index": ",0,1,2,3\n0,1,0,1,1\n1,0,0,1,0\n2,1,1,0,0\n",
    "shuffled index": ",0,1,2,3\n1,1,0,1,1\n0,0,0,1,0\n7,1,1,0,0\n",
    "R": '"V1" "V2" "V3" "V4"\n"1" 1 0 1 1\n"2" 0 0 1 0\n"3" 1 1 0 0\n',
    "numbered columns out of order": "p10,p1,p2,p3\n1,1,0,1\n0,0,0,1\n0,1,1,0\n",
    "markdown": "|a|b|c|d|\n|-|-|-|-|\n|1|0|1|1|\n|0|0|1|0|\n|1|1|0|0|\n",
    "note on first row": CLEAN.replace("\n", ",checked,by me\n", 1),
    "total": NAMED + "Total,2,1,2,1\n",
    "total and mean": NAMED + "Sum,2,1,2,1\nMean,0.67,0.33,0.67,0.33\n",
    "padded facts": "Year,2024,,,\n,0,1,2,3\n" + NAMED,
    "wavelengths over names": ",500,400,450,410\n" + NAMED,
    "dates as headings": "name,2020-01,2020-02,0-4,10+\n" + NAMED,
    "facts over a header": "Gain,5\nExposure,100\n\nname,a,b,c,d\n" + NAMED,
    "sizes and words": "3,4,setosa,versicolor,virginica\n" + CLEAN,
    "padded with zeros": CLEAN.replace("0", "000").replace("1", "001"),
    "brackets in names": "".join(f'"cell (1234, 5678)",{line}\n' for line in CLEAN.split()),
    "word vectors": NAMED.replace("x", '"').replace("y", "%").replace(",", " "),
    "named like statistics": NAMED.replace("z", "SD"),
    "comment over quotes": "# a b c\n" + CLEAN.replace(",", " ").replace("1", '"1"'),
    "total on top": "Total,2,1,2,1\n" + NAMED,
    "total that is out of date": NAMED + "total:,1,1,1,1\n",
    "pandas index alone": "0,1.0,0,1,1\n1,0.0,0,1,0\n2,1.0,1,0,0\n",
    "printed frame": "   0  1  2  3\n0  1  0  1  1\n1  0  0  1  0\n2  1  1  0  0\n",
    "names like comments": NAMED.replace("y", "#1").replace("z", "%z") + "# w,1,1,1,1\n",
    "colours as names": NAMED.replace("x", "#ff0").replace("y", "#0ff").replace("z", "#00f"),
    "name of two lines": NAMED.replace("y", '"y,\nor ""why"""'),
    "words amid": "1,0,x,1,1\n0,0,y,1,0\n1,1,z,0,0\n",
    "decimal commas": CLEAN.replace(",", ";").replace("1", "1,0"),
    "three decimals": CLEAN.replace("0", "0.000").replace("1", "1.000"),
    "words": CLEAN.replace("1", "TRUE").replace("0", "false"),
    "quoted": CLEAN.replace("1", '"1"'),
    "margins": "".join(f",{line},\n" for line in CLEAN.split()),
    "fenced": f"```csv\n{CLEAN}```\n",
    "row commented out": CLEAN + "#1,1,1,1\n#TODO more\n",
    "comment": "# saved by numpy\n" + CLEAN.replace("1", "1.0e+00"),
    "bit strings": CLEAN.replace(",", ""),
    "bracketed rows": "\n".join(map(str, TABLE)),
    "json": json.dumps({"patterns": TABLE}, indent=1),
    "printed": repr(np.array(TABLE, np.uint8)),
    "wrapped": "[[1 0\n  1 1]\n [0 0\n  1 0]\n [1 1\n  0 0]]",
    "matlab": "P = [1 0 1 1; 0 0 1 0;\n 1 1 0 0];",
}
LETTERS = [
    [[1, 1, 1], [0, 1, 0], [0, 1, 0]],
    [[1, 0, 0], [1, 0, 0], [1, 1, 1]],
    [[1, 0, 1], [0, 1, 0], [1, 0, 1]],
]
BITS = "111\n010\n010\n\n100\n100\n111\n\n101\n010\n101\n"
TITLED = "T\n{}\nL\n{}\nX\n{}".format(*BITS.split("\n\n"))
GRIDS = {
    "bits": BITS,
    "numbers": BITS.replace("0", "0 ").replace("1", "1 "),
    "ruled": BITS.replace("\n\n", "\n-----\n"),
    "ruled drawing": BITS.replace("\n\n", "\n=\n").replace("0", " ").replace("1", "*") + "=",
    "ruled by a third symbol": BITS.replace("\n\n", "\n---\n").replace("0", ".").replace("1", "#"),
    "ones on spaces": BITS.replace("0", " "),
    "hashes": BITS.replace("0", ".").replace("1", "#"),
    "stars under sizes": "3 3 3\n\n" + BITS.replace("0", ".").replace("1", "*"),
    "spaced crosses": BITS.replace("0", "o ").replace("1", "X "),
    "on spaces": BITS.replace("0", " ").replace("1", "█").replace(" \n", "\n"),
    "nested": str(LETTERS),
    "printed": str(np.array(LETTERS)),
    "titled matrices": "T = [1 1 1; 0 1 0; 0 1 0];\nL=[1 0 0;1 0 0;1 1 1]\nX = [1,0,1;0,1,0;1,0,1]",
    "titled": TITLED.replace("0", "-").replace("1", "X"),
    "titled numbers": TITLED.replace("0", "0,").replace("1", "1,"),
}
WIDE = (255 * (np.random.default_rng(0).random((6, 16)) < 0.5)).tolist()
GREYS = np.random.default_rng(0).integers(0, 256, (6, 25)).tolist()
DIGITS = ["5", "0", "4", "1", "9", "2"]


def lines(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


LABELLED = [[digit, *row] for digit, row in zip(DIGITS, WIDE, strict=True)]
PIXELS = [f"pixel{number}" for number in range(16)]


@pytest.fixture
def read(tmp_path):
    def written(content, name="p.txt", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return ham.read_patterns(tmp_path / name, **options)

    return written


@pytest.mark.parametrize("form", SAVED)
def test_text_as_people_save_it(form, read):
    assert read(SAVED[form]).values.tolist() == TABLE


@pytest.mark.parametrize("form", GRIDS)
def test_grids_as_people_draw_them(form, read):
    found = read(GRIDS[form])
    assert found.values.tolist() == LETTERS
    assert found.names == (("T", "L", "X") if "titled" in form else None)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("utf-8", ["é", "−", "猫"]),
        ("utf-16", ["é", "−", "猫"]),
        ("utf-16-be", ["a", "b", "c"]),
        ("cp1252", ["Größe", "Müller", "café"]),
        ("cp1251", ["Кошка", "Собака", "Птица"]),
        ("cp932", ["ねこ", "いぬ", "とり"]),
    ],
)
def test_names_survive_any_common_encoding(encoding, names, read):
    found = read(
        lines([name, *row] for name, row in zip(names, TABLE, strict=True)).encode(encoding)
    )
    assert (found.values.tolist(), list(found.names)) == (TABLE, names)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([["label", *PIXELS], *LABELLED], {}),
        ([["Ziffer", *PIXELS], *LABELLED], {}),
        ([["label", *range(16)], *LABELLED], {}),
        ([["", "label", *PIXELS], *([at, *row] for at, row in enumerate(LABELLED))], {}),
        ([[*range(16), "y"], *([*row[1:], row[0]] for row in LABELLED)], {}),
        (LABELLED, {"label_column": "first"}),
        ([["# label", *PIXELS], *LABELLED], {}),
        ([[row[0], " ".join(map(str, row[1:]))] for row in LABELLED], {"label_column": 1}),
        ([[*row[1:], row[0]] for row in LABELLED], {"label_column": "last"}),
        (
            [[*"abcdefghijklmnopq"], *([*row[1:3], row[0], *row[3:]] for row in LABELLED)],
            {"label_column": "C"},
        ),
    ],
)
def test_labels_become_names(rows, options, read):
    found = read(lines(rows), **options)
    assert (found.values.tolist(), list(found.names)) == (WIDE, DIGITS)
    assert any("kept as names" in note for note in found.left_out)


def test_what_is_left_out_is_said(read):
    found = read("Animals\n# by me\nname,a,b,c,d\n" + NAMED + "Total,2,1,2,1\nThe end\n")
    for part in [
        "title on line 1",
        "comment on line 2",
        "header on line 3",
        "total on line 7",
    ]:
        assert part in found.summary()
    assert len(found.facts()["left_out"]) == 6


@pytest.mark.parametrize(
    ("content", "asks", "answer", "expected"),
    [
        ("0,1,1\n1,0,1\n", 'label_column="none"', {"label_column": "none"}, [[0, 1, 1], [1, 0, 1]]),
        ("0,1,1\n1,0,1\n", "label_column=1", {"label_column": 1}, [[1, 1], [0, 1]]),
        ("t,a,b\n0,.5,2\n1,.25,3\n", "row numbers", {"label_column": "t"}, [[0.5, 2], [0.25, 3]]),
        ("01001,2\n00100,4\n", "or one number", {"label_column": "none"}, [[1001, 2], [100, 4]]),
        ("7,1 0 1 1,a\n2,0 0 1 0,b\n", "end a label", {"label_column": 1}, TABLE[:2]),
        ("5,1 0 1\n7,0 1 1\n", "start decimals", {"decimal": "comma"}, [[5.1, 0, 1], [7, 1, 1]]),
        ("7,0110\n2,1001\n", "label_column", {"label_column": 1}, [[0, 1, 1, 0], [1, 0, 0, 1]]),
        ("250000\n310500\n", "one list of 2", {"shape": 1}, [[250000], [310500]]),
        ("10\n11\n", "one list of 2", {"shape": 1}, [[10], [11]]),
        ("0,1,2\n2,2,0\n", "a header or a pattern", {"rows": "1:"}, [[0, 1, 2], [2, 2, 0]]),
        ("0;3.000\n1.000;0\n", "3 or 3000", {"decimal": "comma"}, [[0, 3000], [1000, 0]]),
        ("1;1,000\n0;2\n", "decimal=", {"decimal": "point"}, [[1, 1000], [0, 2]]),
        (CLEAN.replace("\n", ",")[:-1], "shape=12", {"shape": 4}, TABLE),
        (CLEAN.replace(",", "\n"), "one list of 12", {"shape": 4}, TABLE),
        (lines([*WIDE[:3], [], *WIDE[3:]]), "2 blocks of 3", {"shape": 16}, WIDE),
    ],
)
def test_a_doubt_names_the_argument_that_settles_it(content, asks, answer, expected, read):
    with pytest.raises(ValueError, match=asks):
        read(content)
    assert read(content, **answer).values.tolist() == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"a,b\n", "no rows of numbers"),
        (b"1,0,1\n1,0\n", "ragged: line 2 has 2 values, but line 1 has 3"),
        (b"x,1,0,1,1\ny,1,0,1,0\nz,1\n", "ragged: line 3"),
        (b"1010\n011\n1100\n", "ragged: line 2 has 3 values"),
        (b"nan,0,1\n1,0,1\n", "line 1, column 1: 'nan' is NaN"),
        (b"1,x,1\n1,0,1\n", "line 1, column 2: 'x' is not a number"),
        (b"1,0,1 (cat)\n0,1,0 (dog)\n", "'1 .cat.' is not a number"),
        (b"5%,0,1\n7%,0,0\n", "line 1, column 1: '5%' is not a number"),
        (b"1,0,1\nx,x,x\n1,1,0\n", "line 2: 'x x x' is not a row of numbers"),
        (b"1,0,1\n#N/A,0,1\n", "line 2, column 1: '#N/A' is not a number"),
        (b"#DIV/0!;#DIV/0!;1\n1;0;1\n", "line 1, column 1: '#DIV/0!' is not a number"),
        (b"NA NA NA\n1 0 1\n", "line 1, column 1: 'NA' is NaN"),
        (b"1,0,1\n1,,1\n", "line 2, column 2: an empty cell"),
        (b"[[1 0]\n ...\n [0 1]]", "missing rows"),
        (b"##.\n.#.\n\n##.\n.#.\n\n#..\n", "block at line 7 has 1 lines"),
        (b"#.o\n.#.\n", "two symbols"),
        (b'"x,1,0\ny,0,1\n', "line 1 opens a quotation"),
        (b"9007199254740993,0.5\n1,2\n", "line 1, column 1: 9007199254740993 is too large"),
        (b"1.5;2\n1;2,5\n", "line 2, column 2: '2,5' is not a number with a decimal point"),
        (b"a,b\n1,(2.5)\n3,(4.5)\n", "line 2, column 2: '.2.5.' is not a number"),
        (b"$5,$6,1\n7,8,9\n", "line 1, column 1: '.5' is not a number"),
        (b"1,0\n0,1\n1,0,1,1,1\n0,1,1,0,1\n1,1,0,0,0\n", "ragged"),
        (b"T,1,0,,\nL,1,0,1,1\nX,0,0,1,1\n", "line 1, column 4: an empty cell"),
        (b"1,2\n3,4\n7,8x\n", "line 3, column 2: '8x'"),
        (b",1,2\n3,4,5\n6,7,8\n", "line 1, column 1: an empty cell"),
        (b"s,Pb,Cd\na,<0.1,<0.5\nb,1.2,3\n", "line 2, column 2: '<0.1'"),
        (b"%%MatrixMarket matrix coordinate real general\n2 2 1\n1 1 5\n", "Matrix Market"),
        ("1,10²\n2,3\n".encode(), "'10²' is not a number"),
        (bytes(range(256)), "it is not text"),
    ],
)
def test_faulty_text_names_the_cause(content, cause, read):
    with pytest.raises(ValueError, match=cause):
        read(content)


def test_numbers_in_any_convention(read):
    assert read('a,"1,234.5","2,000.5"\nb,1.000E+03,"1,000.0"').values.sum() == 5235
    for text in ("1.234,5;-2\n0;1.000", "1,234.5\t−2\n0\t1,000", "1\u00a0234,5;-2\n0;1\u00a0000"):
        assert read(text).values.tolist() == [[1234.5, -2], [0, 1000]]


@pytest.mark.parametrize("top", ["", "0,1,2,3\n"])
def test_blanks_are_unknown_in_probes(top, read):
    memory = ham.AssociativeMemory.from_patterns(TABLE)
    found = read(top + "1.0,?,,\n,0.0,1.0,\n", like=memory, gaps=True).values
    assert found.nan_to_num(9).tolist() == [[1, 9, 9, 9], [9, 0, 1, 9]]


@pytest.mark.parametrize("seed", range(40))
def test_random_tables_come_back_whole_under_any_trimmings(seed, read):
    random = np.random.default_rng(seed)
    count, size = random.choice([3, 9, 60]), random.choice([12, 25, 26, 65])
    pools = [[-1, 1], [0, 1], range(4), range(256), random.normal(size=9999).tolist()]
    values = random.choice(pools[seed % 5], (count, size)).tolist()
    header, names, numbered, title = random.random(4) < 0.5
    rows = [["name"] * int(names) + [f"v{at}" for at in range(size)]] * int(header)
    rows += [[f"n{at}"] * int(names) + row for at, row in enumerate(values)]
    if numbered and header:
        rows = [[at - 1 if at else "", *row] for at, row in enumerate(rows)]
    text = "Results, May 2024\n\n" * int(title) + lines(rows).replace(",", ",;\t"[seed % 3])
    found = read(text)
    assert found.values.tolist() == values
    assert found.names == (tuple(f"n{at}" for at in range(count)) if names else None)


@pytest.mark.parametrize(
    ("cell", "outcome"), [("0.5", 0.5), ("3000000000", 3e9), ("x", None), ("", None)]
)
def test_one_odd_cell_deep_in_a_long_table(cell, outcome, read):
    rows = [list(row) for row in WIDE * 10]
    rows[30][5] = cell
    if outcome is None:
        with pytest.raises(ValueError, match="line 31, column 6"):
            read(lines(rows))
    else:
        assert read(lines(rows), shape=16).values[30, 5] == outcome


def test_workbooks_follow_the_same_rules(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes", 2024])
    sheet = book.create_sheet("data")
    for row in [[], [None, "label", *PIXELS], *([None, int(row[0]), *row[1:]] for row in LABELLED)]:
        sheet.append(row)
    book.save(path := tmp_path / "p.xlsx")
    found = ham.read_patterns(path)
    assert (found.values.tolist(), list(found.names)) == (WIDE, DIGITS)
    assert "sheet 'Sheet'" in found.left_out
    book.copy_worksheet(sheet)["C3"] = "#DIV/0!"
    book.save(path)
    with pytest.raises(ValueError, match='array="data"'):
        ham.read_patterns(path)
    with pytest.raises(ValueError, match="line 3, column 3: '#DIV/0!'"):
        ham.read_patterns(path, array="data Copy")


@pytest.mark.parametrize(
    "rows",
    [
        [[1, 2, 3], [4, 5, 6], [7, 8, 9]],
        np.arange(64).reshape(4, 16).tolist(),
        np.arange(64.0).reshape(16, 4).T.tolist(),
        [[0.0, 1.0, 2.0], [7.5, 3.5, 0.5]],
        [*TABLE, [2, 1, 2, 1]],
        [[2**53 + 1, 5], [2**53, -(2**62) - 1]],
        [[2**24 + 1, 5], [0, 1e300]],
        [[1, 1, 1], [1, 1, 1]],
        [[10000000, 5], [2, 3], [4, 7]],
        [[10000000, 5], [10, 100000000], [100000000, 1]],
        [[11, 1, 11], [1, 11, 11]],
    ],
)
@pytest.mark.parametrize("separator", [",", " "])
def test_a_number_is_data(rows, separator, read):
    found = read(lines(rows).replace(",", separator))
    assert (found.values.tolist(), found.left_out) == (rows, ())


def test_a_line_of_spaces_is_a_row_of_a_drawing(read):
    found = read("###\n   \n###\n\n# #\n # \n# #\n")
    assert found.values.tolist() == [[[1, 1, 1], [0, 0, 0], [1, 1, 1]], LETTERS[2]]


@pytest.mark.parametrize("names", ["704", "A+-"])
@pytest.mark.parametrize("text", [TITLED, GRIDS["titled numbers"]])
def test_lone_numbers_and_signs_name_the_grids_under_them(text, names, read):
    found = read(text.translate(str.maketrans("TLX", names)))
    assert (found.values.tolist(), found.names) == (LETTERS, tuple(names))


def test_strings_of_bits_may_be_long_or_have_gaps(read):
    bits = np.random.default_rng(0).integers(0, 2, (3, 4900)).tolist()
    assert read(lines(bits).replace(",", "")).values.tolist() == bits
    found = read("??11\n0010\n11?0\n", gaps=True).values.nan_to_num(9)
    assert found.tolist() == [[9, 9, 1, 1], [0, 0, 1, 0], [1, 1, 9, 0]]


def test_a_probe_of_one_known_value_is_no_title(read):
    found = read("2024\n1,2,3\n4,,\n5,6,7\n", shape=3, gaps=True).values.nan_to_num(9)
    assert found.tolist() == [[1, 2, 3], [4, 9, 9], [5, 6, 7]]


@pytest.mark.parametrize(("encoding", "name"), [("cp1252", "Señor"), ("shift_jis", "猫")])
def test_a_guessed_encoding_is_said_and_can_be_given(encoding, name, read):
    text = NAMED.replace("x", name)
    assert "guessed to be" in read(text.encode(encoding)).summary()
    for found in (read(text.encode(encoding), encoding=encoding), read(text)):
        assert (found.names[0], found.hints) == (name, ())
    for wrong in ("utf-8", "no such"):
        with pytest.raises(ValueError, match=f"not {wrong} text"):
            read(text.encode(encoding), encoding=wrong)


def test_a_formula_gives_its_saved_result_or_is_refused(tmp_path):
    book = openpyxl.Workbook()
    for row in ([3, 4, "=A1*2"], [5, 1, "=A2*2"]):
        book.active.append(row)
    book.save(path := tmp_path / "p.xlsx")
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}

    def with_results(*results):
        sheet = parts["xl/worksheets/sheet1.xml"]
        for result in results:
            sheet = re.sub(rb"<v ?/>|<v></v>", b"<v>%d</v>" % result, sheet, count=1)
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in (parts | {"xl/worksheets/sheet1.xml": sheet}).items():
                archive.writestr(name, data)
        return path

    assert ham.read_patterns(with_results(6, 10)).values.tolist() == [[3, 4, 6], [5, 1, 10]]
    # XlsxWriter saves 0 for each result, and asks for a calculation.
    for results in ([], [0, 0]):
        with pytest.raises(ValueError, match=r"line 1, column 3 .* no saved result"):
            ham.read_patterns(with_results(*results))
