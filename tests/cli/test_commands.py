import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import hamtorch as ham


def data_of(outcome):
    code, out, err = outcome
    assert code == 0, err
    return json.loads(out)


def test_compare_prints_its_table_and_never_reuses_a_folder(command):
    line = "compare --size 20 --count 3 --fan-in 5 --epochs 2 --networks 3"
    line += " --regimes clean noisy-derivative"
    code, out, _ = command(line)
    assert code == 0
    assert "noisy-derivative" in out
    assert "tensorboard --logdir logs/compare-" in out
    found = data_of(command(f"{line} --json"))
    assert found["runs"]["clean"]["connections"] == 100
    assert len(list(Path("logs").iterdir())) == 2
    assert data_of(command(f"compare --resume {found['folder']} --json")) == found


def test_design_simulate_and_capacity(command):
    assert (
        data_of(command("design --count 10 --recall 0.94 --size 275 --method thesis --json"))[
            "connections"
        ]
        == 7835
    )
    assert "Simulated recall" in command("design --count 5 --flips 2 --confirm --trials 50")[1]
    assert (
        data_of(command("simulate --min-weight 4 --json"))["recall"]
        == ham.simulate(60, 6, 4).recall
    )
    swept = data_of(command("simulate --size 20:40:10 --flips 0 2 --trials 20 --json"))
    assert len(swept["results"]) == 6
    assert Path(swept["plot"]).exists()
    rate = ham.multilevel.storage_rate(7, 7, (-2, -1, 1, 2), (-50, 0, 50), 40).rate
    for typed in (
        "--levels -2,-1,1,2 --thresholds -50,0,50",
        "--levels -2 -1 1 2 --thresholds -50 0 50",
        "--spacing 50",
    ):
        assert data_of(command(f"capacity {typed} --trials 40 --json"))["rate"] == rate
    assert (
        "Plot: "
        in command("capacity --levels 2 -3,-1,1,3 --count 3 4 --trials 10 --method normalised")[1]
    )


@pytest.mark.parametrize("suffix", ["npy", "csv"])
def test_store_recall_and_inspect_on_arrays(suffix, command, generator):
    patterns = ham.random_patterns(4, 60, (0, 255), generator=generator)
    for name, rows in {
        "patterns": patterns,
        "probes": ham.corrupt(patterns, 3, generator=generator),
    }.items():
        np.save(f"{name}.npy", rows.numpy().astype(np.uint8))
        np.savetxt(f"{name}.csv", rows, fmt="%d", delimiter=";")
    stored = data_of(command(f"store patterns.{suffix} --out m.safetensors --fan-in 12 --json"))
    assert (stored["clean_recall"], stored["bytes"]) == (1, Path("m.safetensors").stat().st_size)
    recalled = data_of(command(f"recall m.safetensors probes.{suffix} --out out.{suffix} --json"))
    assert recalled["patterns"] == [0, 1, 2, 3]
    assert Path(f"out.{suffix}").read_bytes() == Path(f"patterns.{suffix}").read_bytes()
    assert Image.open("out-sheet.png").mode == "RGB"
    assert (
        data_of(command("inspect m.safetensors --csv tables --json"))["connections"]
        == stored["connections"]
    )
    assert len(Path("tables/connections.csv").read_text().splitlines()) == stored["connections"] + 1

    for line in (
        f"store patterns.{suffix} --out m.safetensors",
        f"recall m.safetensors probes.{suffix} --out out.{suffix}",
    ):
        before = {path: path.read_bytes() for path in Path().glob("*.*")}
        code, _, err = command(line)
        assert (code, "already exists" in err) == (1, True)
        assert {path: path.read_bytes() for path in Path().glob("*.*")} == before
        assert command(f"{line} --overwrite")[0] == 0


def test_store_and_recall_on_a_folder_of_images(command, generator):
    greys = (85 * torch.randint(4, (5, 8, 10), generator=generator)).byte().numpy()
    for folder, images in {
        "old": greys[:3],
        "new": greys[3:],
        "cut": greys * (np.arange(10) < 7),
    }.items():
        Path(folder).mkdir()
        for number, image in enumerate(images):
            Image.fromarray(image.astype(np.uint8)).resize((20, 16), 0).save(
                f"{folder}/{number}.png"
            )
    Image.fromarray(np.tile(np.arange(10) < 7, (8, 1))).save("known.png")
    assert data_of(command("store old --out a --size 10x8 --levels 4 --json"))["levels"] == [
        0,
        85,
        170,
        255,
    ]
    assert data_of(command("store new --start a --out b --bits 8 --json"))["count"] == 5
    assert command("recall b cut --known known.png --out whole")[0] == 0
    assert [
        np.asarray(Image.open(f"whole/{number}.png")).tolist() for number in range(5)
    ] == greys.tolist()


def test_continuous_arrays_store_with_levels_and_keep_their_grid(command):
    np.save("x.npy", np.random.default_rng(0).random((3, 40)))
    assert (
        data_of(command("store x.npy --out m --levels 3 --recall 0.5 --noise 0.02 --json"))[
            "recall"
        ]
        > 0.5
    )
    assert data_of(command("recall m x.npy --out y.npy --json"))["patterns"] == [0, 1, 2]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("compare --patterns missing.csv", "missing.csv: No such file"),
        ("compare --patterns grey.csv", "grey values"),
        ("compare --size many", "invalid int value"),
        ("compare --networks 1000000", "past the limit"),
        ("compare --logdir grey.csv/logs --networks 2", "Not a directory"),
        ("compare --resume .", "not a comparison"),
        ("compare --resume . --epochs 3", "leave out epochs"),
        ("design --count 10 --size 20", "would do"),
        ("simulate --size 60.5", "whole number"),
        ("simulate --size 9:1", "1 to 1,000 values"),
        ("simulate --device moon", "not available"),
        ("capacity --thresholds 1,2", "4 levels need 3 thresholds"),
        ("store grey.csv --out nowhere/m", "cannot write there"),
        ("store grey.csv --out grey.csv --overwrite", "is an input"),
        ("inspect grey.csv", "not a hamtorch memory"),
    ],
)
def test_a_fault_is_one_line_and_a_failing_exit(line, cause, command):
    Path("grey.csv").write_text("0,9,255\n255,0,0\n")
    code, out, err = command(line)
    assert code != 0
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


def test_recall_ignores_nan_where_unknown_and_never_replaces_an_input(command, generator):
    patterns = ham.random_patterns(2, 40, generator=generator)
    ham.save(ham.AssociativeMemory.from_patterns(patterns), "m")
    np.save("known.npy", known := np.arange(40) < 30)
    np.save("cut.npy", np.where(known, patterns, np.nan))
    np.savetxt("cut.csv", np.load("cut.npy"), delimiter=",")
    for probes in ("cut.npy", "cut.csv"):
        line = f"recall m {probes} --known known.npy --overwrite --out"
        assert command(f"{line} whole.tsv")[0] == 0
        assert np.array_equal(np.loadtxt("whole.tsv", delimiter="\t"), patterns)
        assert all("is an input" in command(f"{line} {out}")[2] for out in (probes, "known.npy"))
        assert "misnamed" in command(f"{line} whole.png")[2]
        assert "NaN" in command(f"recall m {probes} --out other.npy")[2]


def test_compare_rounds_grey_patterns_when_asked(command):
    Path("grey.csv").write_text("0,9,255,200\n255,0,0,130\n")
    line = "compare --patterns grey.csv --levels 2 --epochs 1 --networks 1 --regimes clean --json"
    saved = np.load(Path(data_of(command(line))["folder"], "patterns.npy"))
    assert saved.tolist() == [[0, 0, 255, 255], [255, 0, 0, 255]]
