import json
import shutil
from pathlib import Path

import pytest
import torch

import hamtorch as ham
from hamtorch.training import RecallCurves

PRUNING = {"margin": "loss/margin", "network": "loss/recall"}
SMALL = {"size": 30, "count": 4, "min_weight": 2, "flips": 2, "epochs": 4, "networks": 6}


def test_the_chapter_three_table(tmp_path):
    regimes = ["untrained", "clean", "noisy", "random-clean", "random-noisy"]
    found = ham.compare(networks=300, regimes=regimes, logdir=tmp_path)
    reference = {
        ("untrained", 0): (91.5, 86.5),
        ("clean", 3): (99.4, 98.2),
        ("noisy", 5): (99.1, 97.6),
        ("random-clean", 50): (99.6, 90),
        ("random-noisy", 50): (99.4, 82),
    }
    for (regime, epoch), shares in reference.items():
        for tag, expected in zip(("recall/one_step", "recall/tolerance"), shares, strict=True):
            mean, (low, high) = found.share(regime, tag, epoch)
            assert abs(mean - expected / 100) < high - low, (regime, tag)
    damaged = [
        100 * found.share(regime, f"generalization/{name}").mean
        for regime in regimes[3:]
        for name in ("one_step", "tolerance")
    ]
    assert damaged == pytest.approx([92, 2, 91, 12], abs=2)


def test_every_run_has_the_same_tags_and_steps(tmp_path, events, monkeypatch):
    monkeypatch.setattr("hamtorch.comparison.ensemble._MAX_STEPS", 60)
    found = ham.compare(**SMALL, logdir=tmp_path)
    runs = {path.parent.name for path in found.folder.rglob("events.*")}
    assert runs == {"untrained", "clean", "noisy", "random-clean", "random-noisy", *PRUNING}
    for name in runs:
        run = events(found.folder / name)
        for tag, curve in found.runs[name].curves.items():
            logged = {point.step: point.value for point in run.Scalars(tag)}
            assert logged == pytest.approx({step: point[0] for step, point in curve.items()})
        assert [point.step for point in run.Scalars("recall/tolerance")] == [0, 1, 2, 3, 4]
        assert [point.step for point in run.Scalars("generalization/settled")] == list(range(7))
        assert run.Tags()["histograms"] == ["weights"]
        assert run.Tags()["images"] == ["mask", "probe_recalled_target"]
        assert "_hparams_/session_start_info" in run.PluginTagToContent("hparams")
    starts = {found.share(name, "recall/one_step", 0) for name in ("untrained", "clean", "noisy")}
    assert len(starts) == 1
    for name, loss in PRUNING.items():
        run, budget = found.runs[name], found.runs["clean"].connections
        assert {tag for tag in run.curves if "loss" in tag} == {loss}
        assert len(run.curves["connections"]) == 5
        for (used,) in (*run.curves["connections"].values(), [run.connections]):
            assert budget - 30 < used <= budget
    assert (found.folder / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_margin_run_does_not_dip_while_it_prunes_and_the_table_explains_itself(tmp_path):
    result = ham.compare(networks=20, epochs=30, regimes=["margin"], logdir=tmp_path)
    assert min(point[0] for point in result.runs["margin"].curves["recall/one_step"].values()) > 0.9
    explained = [line.split()[0] for line in result.table().splitlines() if line.startswith("  ")]
    assert explained == ["one_step", "settled", "tolerance", "margin"]


def test_real_digits_need_the_centred_prior_and_get_it(digits, tmp_path):
    found = ham.compare(patterns=digits[:6] > 7, networks=4, regimes=["noisy"], logdir=tmp_path)
    assert (found.settings.prior, found.settings.size) == ("covariance", 64)
    assert found.share("noisy", "recall/one_step").mean > 0.95


def test_multilevel_training_improves_on_the_prior(tmp_path):
    regimes = ["untrained", "noisy", "random-clean"]
    found = ham.compare(levels=4, networks=20, regimes=regimes, logdir=tmp_path)
    untrained, *trained = (found.share(name, "generalization/one_step").mean for name in regimes)
    assert min(trained) > untrained + 0.3


def test_an_interrupted_run_resumes_to_the_same_result(digits, tmp_path, monkeypatch, events):
    options = {
        "patterns": digits[:5] > 7,
        "epochs": 4,
        "networks": 3,
        "regimes": ["clean", "random-noisy", "untrained"],
    }
    whole = ham.compare(**options, logdir=tmp_path / "whole")
    record, epochs = RecallCurves.on_train_epoch_end, []

    def stop_in_the_second_run(self, trainer, module):
        epochs.append(trainer.current_epoch)
        if len(epochs) == 7:
            raise KeyboardInterrupt
        record(self, trainer, module)

    monkeypatch.setattr("hamtorch.training.checkpoints._SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(RecallCurves, "on_train_epoch_end", stop_in_the_second_run)
    with pytest.raises(KeyboardInterrupt):
        ham.compare(**options, logdir=tmp_path / "cut")
    resumed = ham.resume_comparison(next((tmp_path / "cut").iterdir()))
    assert epochs[7:] == [2, 3, 0, 1, 2, 3]
    assert resumed.runs == whole.runs
    assert [
        point.step for point in events(resumed.folder / "random-noisy").Scalars("recall/one_step")
    ] == list(range(5))


@pytest.mark.filterwarnings("error:.* is damaged")
def test_a_comparison_that_version_0_1_left_unfinished_resumes(tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "fixtures/v1-comparison", tmp_path / "old")
    runs = ham.resume_comparison(old).runs
    connections, curves = json.loads((old / "noisy/run.json").read_text())
    assert runs["noisy"].connections == runs["margin"].connections == connections == 48
    assert runs["noisy"].curves["recall/one_step"][30] == curves["recall/one_step"]["30"]
    # The checkpoint is of epoch 14, from before connections were logged.
    assert list(runs["margin"].curves["connections"]) == list(range(15, 31))
    assert list(runs["margin"].curves["loss/margin"]) == list(range(1, 31))


@pytest.mark.parametrize(
    ("name", "content"), [("run.json", b""), ("run.json", b"[1, {}]"), ("last.ckpt", b"PK\3\4")]
)
def test_a_run_whose_files_are_damaged_is_trained_again(name, content, tmp_path):
    whole = ham.compare(**SMALL, regimes=["noisy"], logdir=tmp_path)
    (whole.folder / "noisy" / "run.json").unlink()
    (whole.folder / "noisy" / name).write_bytes(content)
    with pytest.warns(UserWarning, match=f"{name} is damaged"):
        assert ham.resume_comparison(whole.folder).runs == whole.runs


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"size": 100_000}, "past the limit"),
        ({"flips": 61}, "flips must be"),
        ({"min_weight": 7}, "under one connection"),
        ({"min_weight": 2, "fan_in": 3}, "only one of"),
        ({"patterns": torch.arange(12).view(2, 6)}, "grey values"),
        ({"patterns": torch.eye(6), "size": 5}, "patterns have size 6"),
        ({"regimes": ["best"]}, "a regime must be"),
    ],
)
def test_impossible_options_are_refused_before_a_folder_is_made(options, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        ham.compare(**options, logdir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_on_a_gpu(cuda, tmp_path):
    here, there = (ham.compare(**SMALL, device=device, logdir=tmp_path) for device in ("cpu", cuda))
    assert (
        there.runs["untrained"].curves["recall/one_step"]
        == here.runs["untrained"].curves["recall/one_step"]
    )
