import json
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import scipy.io
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

import hamtorch as ham

LETTERS = {
    "T": "##### ..#.. ..#.. ..#.. ..#..",
    "L": "#.... #.... #.... #.... #####",
    "X": "#...# .#.#. ..#.. .#.#. #...#",
}
BITS = np.array([[mark == "#" for mark in rows.replace(" ", "")] for rows in LETTERS.values()], int)


@pytest.fixture
def run(command):
    def data(line):
        code, out, err = command(f"{line} --json")
        assert code == 0, err
        return json.loads(out)

    return data


@pytest.fixture
def letters(command):
    """A memory `m` of three named letters, and probes of them with one wrong position each."""
    memory = ham.AssociativeMemory.from_patterns(BITS.reshape(3, 5, 5), prior="projection")
    memory.names = tuple(LETTERS)
    ham.save(memory, "m")
    np.savetxt("probes.csv", BITS ^ np.eye(3, 25, 6, dtype=int), fmt="%d", delimiter=",")


def save_all(folder, pictures, suffix=".png", **options):
    for name, pixels in pictures.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path(folder, name + suffix), **options)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_colour_photographs_come_back_exactly_with_no_options(run, command):
    china, flower = load_sample_images().images
    photos = {
        "china": china[::8, ::8][:48, :64],
        "tower": china[60:252:4, 60:316:4],
        "plants/flower": flower[::8, ::8][:48, :64],
        "plants/petals": flower[100:292:4, 200:456:4],
    }
    noise = np.random.default_rng(0).normal(0, 40, (48, 64, 3))
    quarter = np.outer(np.arange(48) < 24, np.arange(64) < 32)[..., None]
    save_all("photos", photos)
    save_all("jpeg", photos, ".jpg", quality=15)
    save_all(
        "noise", {name: (each + noise).clip(0, 255).astype("u1") for name, each in photos.items()}
    )
    save_all("covered", {name: each * ~quarter for name, each in photos.items()})
    Path("photos/notes.txt").touch()
    for _ in range(2):
        code, out, _ = command("store photos --out photos/m --overwrite")
        assert (code, "with hidden neurons" in out, "notes.txt" in out) == (0, True, True)
    assert ham.load("photos/m").count == 4
    for damage in ("jpeg", "noise", "covered"):
        found = run(f"recall photos/m {damage} --out out-{damage}")
        assert (found["names"], found["marks"]) == (sorted(photos), [None] * 4)
        for name, photo in photos.items():
            assert np.array_equal(Image.open(f"out-{damage}/{name}.png"), photo)
    Image.fromarray(~quarter[..., 0]).save("known.png")
    assert run("recall photos/m covered --known known.png --out o.npy")["distances"] == [0] * 4
    Image.fromarray(china[200:, 300:]).save("stranger.png")
    assert run("recall photos/m stranger.png --out s.png")["marks"] == ["doubtful"]


def test_black_and_white_is_asked_for_and_never_blanks_a_picture(run, command):
    shapes = BITS.reshape(3, 5, 5, 1).astype(bool)
    inks = {"red": (200, 0, 0), "blue": (0, 0, 200), "yellow": (255, 255, 0)}
    pictures = {
        name: np.where(shape, inks[name], 255).astype("u1")
        for name, shape in zip(inks, shapes, strict=True)
    }
    save_all("shapes", pictures)
    assert run("store shapes --out colour")["shape"] == [5, 5, 3]
    assert "'yellow' would be blank" in command("store shapes --out m --levels 2")[2]
    Path("shapes/yellow.png").unlink()
    found = run("store shapes --out m --levels 2 --hidden")
    assert (found["shape"], len(found["levels"])) == ([5, 5], 2)
    assert found["input"]["changes"] == ["made grey", "rounded to 2 levels"]
    shown = {
        tuple(pixel) for pixel in np.asarray(Image.open(found["sheet"])).reshape(-1, 3).tolist()
    }
    assert {inks["red"], inks["blue"]} <= shown


def test_deep_greys_and_the_background_are_kept_for_probes(run):
    deep = np.random.default_rng(0).integers(0, 4096, (2, 6, 6)).astype(np.uint16)
    save_all("deep", dict(zip("ab", deep, strict=True)))
    save_all("shallow", {"b": (deep[1] // 16).astype("u1")})
    run("store deep --white 4095 --out m")
    run("recall m shallow --out o")
    assert np.array_equal(Image.open("o/b.png"), deep[1])
    alpha = 255 * BITS.reshape(3, 5, 5).astype("u1")
    save_all(
        "icons",
        {
            str(grey): np.dstack([0 * alpha[at] + grey, alpha[at]])
            for at, grey in enumerate([0, 255])
        },
    )
    run("store icons --out i --hidden --background 128")
    assert run("recall i icons/0.png --out i.png")["distances"] == [0]


def test_recall_names_each_probe_and_marks_the_odd_ones(letters, command, run):
    mixture = BITS[0] * (np.arange(25) < 12) + BITS[2] * (np.arange(25) >= 12)
    rows = {"near": BITS[1] ^ (np.arange(25) == 7), "inverse": 1 - BITS[0], "\x1b[31m": mixture}
    np.savez("p.npz", probes=np.stack([*rows.values()]), names=[*rows])
    found = run("recall m p.npz --out o.npy")
    assert (found["names"][:2], found["marks"][:2]) == (["L", None], [None, "spurious"])
    assert found["marks"][2] is not None
    assert found["distances"][:2] == [pytest.approx(1 / 25), None]
    listing = command("recall m p.npz --out o.npy --overwrite --max-distance 0.01")[1]
    assert ["near", "L", "0.040", "doubtful"] in [line.split() for line in listing.splitlines()]
    assert "\x1b" not in listing


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".pt", ".mat", ".xlsx", ".tsv", ".txt", ""])
def test_a_result_is_in_the_format_of_its_suffix(suffix, letters, run):
    run(f"recall m probes.csv --out o{suffix}")
    load = {
        ".npy": np.load,
        ".npz": lambda path: np.load(path)["patterns"],
        ".pt": torch.load,
        ".mat": lambda path: scipy.io.loadmat(path)["patterns"],
        ".xlsx": lambda path: ham.read_patterns(path, array="Sheet").values,
        "": lambda path: np.loadtxt(path, delimiter=","),
    }.get(suffix, np.loadtxt)
    assert load(f"o{suffix}").tolist() == BITS.tolist()


def test_a_drawing_with_gaps_comes_back_as_a_drawing(letters, run, command):
    Path("p.txt").write_text("#####\n..#..\n..#..\n?????\n?????\n")
    assert "--gaps" in command("recall m p.txt --out o.txt")[2]
    assert run("recall m p.txt --out o.txt --gaps")["names"] == ["T"]
    assert Path("o.txt").read_text().split() == LETTERS["T"].split()


def test_on_a_full_disk_the_old_results_are_kept(letters, command, run):
    resource = pytest.importorskip("resource")
    np.save("many.npy", np.tile(BITS, (4, 1)))
    run("recall m probes.csv --out o.npy")
    # Batches have a kernel of their own, which numba must not be left to cache under the limit.
    run("recall m many.npy --out all.npy")
    before, limits = files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))
    try:
        code, _, err = command("recall m many.npy --out o.npy --overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (code, "o.npy: File too large" in err, files()) == (1, True, before)


def test_a_sheet_says_when_it_leaves_probes_out_and_keeps_the_marked(letters, run, monkeypatch):
    from hamtorch.cli import pictures

    drawn, draw = [], pictures.labelled_sheet
    monkeypatch.setattr(
        pictures, "labelled_sheet", lambda *given: drawn.extend(given) or draw(*given)
    )
    np.save("many.npy", np.vstack([np.tile(BITS, (20, 1)), 1 - BITS[:1]]))
    run("recall m many.npy --out o.npy")
    title, rows = drawn
    assert title.startswith("40 of 61 probes")
    assert (rows["probe"][-1].caption, rows["recalled"][-1].caption) == (["60"], ["spurious"])


def test_labels_targets_and_forgetting(run, command):
    Path("p.csv").write_text(
        "".join(
            f"{','.join(map(str, row))},{label}\n"
            for row, label in zip(BITS, [7, 2, 0], strict=True)
        )
    )
    assert "if so, give --label-column last" in command("store p.csv --hidden --out whole")[1]
    stored = run("store p.csv --label-column last --shape 5x5 --hidden --out m")
    assert (stored["input"]["names"], stored["kind"]) == (["7", "2", "0"], "hidden")
    assert run("recall m p.csv --label-column last --out o.csv")["names"] == ["7", "2", "0"]
    assert "give --label-column first or" in command("recall m p.csv --out o.npy")[2]
    for word, left in {"0": ("7", "2"), "index:0": ("2", "0")}.items():
        run(f"store --start m --forget {word} --out less --overwrite")
        assert ham.load("less").names == left
    Path("t.txt").write_text("0\n1\n2\n")
    run("store p.csv --label-column last --targets t.txt --hidden --out pairs")
    run("recall pairs p.csv --label-column last --out values.txt")
    assert Path("values.txt").read_text() == "0\n1\n2\n"


def test_probe_columns_are_matched_by_their_headings(run):
    Path("p.csv").write_text("age,height,score\n20.5,1.8,7.25\n61.5,1.5,2.5\n")
    Path("q.csv").write_text("Score,age,height\n2.4,60,1.5\n")
    run("store p.csv --out m")
    run("recall m q.csv --out o.csv")
    assert Path("o.csv").read_text() == "61.5,1.5,2.5\n"


def test_masks_follow_headings_and_a_renamed_heading_is_a_question(run, command):
    Path("p.csv").write_text("a,b,c,d\n8,12,198,157\n123,57,15,129\n0,0,190,60\n")
    Path("q.csv").write_text("d,c,b,a,Ziffer\n157,198,0,0,4\n")
    run("store p.csv --out m")
    for mask in ("d,c,b,a\n1,1,0,0\n", "c,a,d,b\n1,0,1,0\n", "1,1,0,0\n"):
        Path("k.csv").write_text(mask)
        found = run("recall m q.csv --known k.csv --out o.npy --overwrite")
        assert (found["patterns"], found["distances"]) == ([0], [0])
    Path("q.csv").write_text("a (cm),b,c,d\n123,57,15,129\n")
    error = command("recall m q.csv --out n.npy")[2]
    assert "no heading 'a'" in error and "--by-position" in error
    assert run("recall m q.csv --out n.npy --by-position")["patterns"] == [1]


def test_several_paths_are_one_pattern_each(run, command):
    for name, bits in zip(LETTERS, BITS, strict=True):
        np.savetxt(f"{name}.pat", bits.reshape(5, 5), "%d")
    assert run("store T.pat L.pat X.pat --hidden --out m")["input"]["names"] == ["T", "L", "X"]
    assert run("recall m X.pat T.pat --out o.npy")["names"] == ["X", "T"]
    assert np.array_equal(np.load("o.npy"), BITS[[2, 0]].reshape(2, 5, 5))
    assert "--shape 5x5" in command("store T.pat --hidden --out one")[1]


def test_a_workbook_of_results_is_exact(run, command):
    np.save("p.npy", floats := np.random.default_rng(0).normal(size=(5, 20)))
    run("store p.npy --out m")
    run("recall m p.npy --out o.xlsx")
    assert np.array_equal([*openpyxl.load_workbook("o.xlsx").active.values], floats)
    np.save("p.npy", [[2**53 + 1, 5], [1, 2]])
    run("store p.npy --out large")
    assert "would round" in command("recall large p.npy --out large.xlsx")[2]


def test_store_keeps_the_old_memory_if_the_sheet_cannot_be_written(letters, command, run):
    resource = pytest.importorskip("resource")
    run("store probes.csv --hidden --out m --overwrite")
    before, limits = files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    room = len(before[Path("m")]) + 200
    assert len(before[Path("m-stored.png")]) > room
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        code, _, err = command("store probes.csv --hidden --noise 0.1 --out m --overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (code, "m-stored.png: File too large" in err, files()) == (1, True, before)


def test_advice_on_blanks_suits_the_command(letters, command):
    Path("p.csv").write_text(Path("probes.csv").read_text().replace(",1,", ",,", 1))
    for line in ("store p.csv --out n", "store p.csv --start m --out n"):
        assert command(line)[2].endswith("fill it in, or remove that pattern\n")
    assert "with --gaps" in command("recall m p.csv --out o.csv")[2]


def test_wiring_options_reach_the_memory(run, generator):
    np.save("p.npy", ham.random_patterns(2, 24, generator=generator))
    allowed = np.add.outer(np.arange(24), np.arange(24)) % 3 > 0
    np.savetxt("allowed.csv", allowed, fmt="%d", delimiter=",")
    line = "store p.npy --out m --symmetric --fan-out 8 --connections 150 --allowed allowed.csv"
    found = run(f"{line} --weight-noise 0.05 --damage changed:0.05")
    layer = ham.load("m").layer
    weight = (layer.weight * layer.mask).detach().numpy()
    assert (found["damage"], found["clean_recall"]) == ("changed:0.05", 1)
    assert np.array_equal(weight, weight.T) and not weight[~allowed].any()
    assert (weight != 0).sum(0).max() <= 8 and (weight != 0).sum() <= 150
    assert ham.load("m").settings["weight_noise"] == 0.05


@pytest.mark.parametrize("separator", [",", ";", "\n"])
def test_signs_are_read_kept_and_shown(separator, run, command, generator):
    np.save("p.npy", ham.random_patterns(2, 24, generator=generator))
    signs = [1, 1, -1, 0] * 6
    Path("signs.csv").write_text(separator.join(map(str, signs)))
    run("store p.npy --out m --fan-in 6 --bits 3 --noise 0 --signs signs.csv")
    assert ham.load("m").settings["signs"].tolist() == signs
    assert "12 excitatory, 6 inhibitory, 6 free" in command("inspect m")[1]
    Path("signs.csv").write_text(separator.join(["2"] * 24))
    assert "24 signs, each 1, -1 or 0" in command("store p.npy --out n --signs signs.csv")[2]


def test_recall_searches_for_the_fewest_connections(run, generator):
    np.save("p.npy", ham.random_patterns(2, 20, generator=generator))
    found = run("store p.npy --out m --recall 0.9 --fewest connections --noise 0")
    assert found["recall"] == 1 and ham.load("m").settings["connections"] < 20 * 3


def test_a_near_stranger_is_doubtful_and_a_far_noisy_copy_is_not(run):
    patterns = np.zeros((2, 100), int)
    patterns[0, :10] = patterns[1, 10:20] = 1
    ham.save(ham.store(patterns, hidden=True), "m")
    places = np.arange(100)
    np.save(
        "p.npy", [(places < 7) | (places % 2 * (places // 10 == 1)), patterns[0] | (places >= 80)]
    )
    found = run("recall m p.npy --out o.npy")
    assert found["distances"] == pytest.approx([0.08, 0.2])
    assert found["marks"] == ["doubtful", None]


def test_a_temperature_is_seeded(letters, run):
    ends = []
    line = "recall m probes.csv --asynchronous --temperature 3"
    for seed in (1, 1, 2):
        run(f"{line} --out {len(ends)}.npy --seed {seed}")
        ends.append(np.load(f"{len(ends)}.npy").tolist())
    assert ends[0] == ends[1] != ends[2]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("recall m probes.csv --out o.json", "can be written as .csv"),
        ("recall m probes.csv --out o.csv --sheet s.jpg", "must end in .png"),
        ("recall m probes.csv --out o.csv --known two.npy", "has 2 masks"),
        ("recall m probes.csv --out o.csv --known signs.npy", "mask of 0 and 1"),
        ("recall m probes.csv --out o.csv --array x", "--array does not apply"),
        ("recall m short.npy --out o.csv", "takes patterns of shape (5, 5)"),
        ("store probes.csv --out n --size 4", "--background are for pictures"),
        ("store probes.csv --out n --targets two.npy", "2 targets, for 3 patterns"),
        ("store close.npy --out n --levels 2", "would be the same pattern once rounded"),
        (
            "store --start m --forget Q --out n",
            "--forget has 'Q', but start has no pattern of that name",
        ),
        ("store --out n", "give a file"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(line, cause, letters, command):
    arrays = {"two": BITS[:2], "signs": 2 * BITS - 1, "short": BITS[:, 1:]}
    for name, array in (arrays | {"close": [[0, 9, 1], [1, 9, 0]]}).items():
        np.save(name, array)
    before = files()
    code, out, err = command(line)
    assert (code, out, err.count("\n"), files()) == (1, "", 1, before)
    assert cause in err


@pytest.mark.parametrize("fewest", ["fan-in", "connections"])
def test_a_search_on_many_greys_gets_hidden_neurons(fewest, command, generator, tmp_path):
    greys = torch.randint(256, (4, 6, 6), generator=generator, dtype=torch.uint8)
    (tmp_path / "photos").mkdir()
    for index, pixels in enumerate(greys):
        Image.fromarray(pixels.numpy()).save(tmp_path / "photos" / f"{index}.png")
    status, output, _ = command(f"store photos --recall 0.9 --fewest {fewest} --out m")
    assert status == 0 and "with hidden neurons, because the values have" in output


def test_a_long_listing_is_cut_and_the_json_is_whole(letters, command, run):
    np.save("many.npy", np.vstack([np.tile(BITS, (400, 1)), 1 - BITS[:1]]))
    lines = command("recall m many.npy --out o.csv")[1].splitlines()
    end = lines.index("1,000 of 1,201 probes, with 1 of the marked ones; --json lists them all")
    assert lines[end - 1].split() == ["1200", "-", "-", "spurious"] and end == 1003
    assert np.array_equal(np.loadtxt("o.csv", delimiter=","), np.load("many.npy"))
    assert run("recall m many.npy --out all.npy")["names"] == [*"TLX" * 400, None]


def test_a_poor_memory_says_so_and_its_advice_works(command, run):
    blocks = np.random.default_rng(0).integers(0, 2, (4, 4, 4), "u1").repeat(3, 1).repeat(3, 2)
    save_all("scans", dict(zip("abcd", 255 * blocks, strict=True)), ".jpg", quality=95)
    code, out, _ = command("store scans --fan-in 20 --out m")
    assert (
        code == 0 and "corrects almost nothing" in out and "--levels 2" in out and "--hidden" in out
    )
    for number, advice in enumerate(["--fan-in 20 --levels 2", "--hidden"]):
        stored = run(f"store scans {advice} --out m{number}")
        assert stored["recall"] > 0.95 and stored["warning"] is None


def test_the_pruned_search_is_measured_and_recalled_apart(run):
    patterns = np.array([[0] * 40, [1] * 40])
    np.save("p.npy", patterns)
    stored = run("store p.npy --hidden --fan-in 1 --noise 0.3 --out m")
    assert stored["recall"] > 0.99 and stored["pruned_recall"] == pytest.approx(0.7, abs=0.07)
    assert "a chip" in stored["warning"] and "a larger --fan-in" in stored["warning"]

    memory = ham.load("m")
    patterns[:, memory.sources.flatten()] ^= 1
    np.save("probes.npy", patterns)
    memory.widen = False
    ham.save(memory, "chip")
    assert [run(f"inspect {file}")["rule"] for file in ("m", "chip")] == [
        "widened search",
        "pruned search",
    ]
    answers = {"m": [0, 1], "m --no-widen": [1, 0], "chip": [1, 0], "chip --widen": [0, 1]}
    for line, expected in answers.items():
        assert run(f"recall {line} probes.npy --out o.npy --overwrite")["patterns"] == expected


def test_a_metric_is_given_or_said_to_be_chosen(run, command, monkeypatch):
    np.save("p.npy", BITS)
    assert run("store p.npy --metric cosine --out m")["chosen_metric"] is None
    facts = run("inspect m")
    assert (facts["rule"], facts["metric"]) == ("metric", "cosine")
    code, _, err = command("store p.npy --metric cosine --no-hidden --out n")
    assert code == 1 and "--metric needs hidden neurons" in err
    chosen = ham.store(BITS, metric="euclidean", damage=ham.damage.gaussian(0.5))
    chosen.settings["chosen_metric"] = chosen.settings.pop("metric")
    monkeypatch.setattr(ham, "store", lambda *_, **__: chosen)
    _, out, _ = command("store p.npy --hidden --damage gaussian:0.5 --out n")
    assert "Chose the metric euclidean, which recalls most from gaussian:0.5" in out


def test_a_short_table_is_measured_with_a_wrong_value(run):
    np.savetxt("p.csv", np.random.default_rng(0).integers(0, 99, (6, 10)), "%d", ",")
    stored = run("store p.csv --out m")
    assert (stored["flips"], stored["recall"]) == (1, 1)
