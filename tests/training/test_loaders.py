"""`MemoryModule` on ordinary loaders, with Lightning's own callbacks and loggers."""

import csv
import io

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    LambdaCallback,
    ModelCheckpoint,
    WeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from PIL import Image
from PIL.ImageDraw import ImageDraw
from torch.utils.data import DataLoader, TensorDataset

import hamtorch as ham
from hamtorch.training import (
    DeltaRule,
    GradualPruning,
    MarginRule,
    MemoryModule,
    MemoryPictures,
    PatternData,
    RecallCurves,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(LeafSpec|many workers|`val_dataloader`|number of training batches)"
)
RULES = [DeltaRule(), MarginRule(steps=80, learning_rate=0.3)]


def loader(*parts, batch_size=4):
    return DataLoader(TensorDataset(*parts), batch_size)


@pytest.fixture
def patterns(generator):
    return ham.random_patterns(8, 24, generator=generator)


@pytest.fixture
def layer(generator):
    return ham.HebbianLayer(24, bias=True, generator=generator)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("levels", "dtype", "bias"),
    [
        ((0, 1), torch.bool, False),
        ((0, 255), torch.uint8, True),
        ((0, 1, 2, 3), torch.float64, True),
    ],
)
def test_images_are_learnt_in_their_own_values(rule, levels, dtype, bias, generator, own_trainer):
    images = ham.random_patterns(3, 36, levels, generator=generator).to(dtype).view(3, 6, 6)
    module = MemoryModule(ham.HebbianLayer(36, bias=bias, generator=generator), rule=rule)
    assert module(images).shape == images.shape
    trainer = own_trainer(40, check_val_every_n_epoch=40)
    trainer.fit(module, DataLoader(images, 2), loader(images))
    assert module.threshold.levels.tolist() == list(levels)
    assert torch.equal(module.to_memory().recall(images).state, images)
    assert torch.equal(torch.cat(trainer.predict(module, loader(images))).to(dtype), images)
    assert trainer.test(module, loader(images), verbose=False)[0]["test/settled"] == 1


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("continuous", "middle", "unit", "levels"),
    [(False, 127.5, 127.5, (0, 1)), (False, 0, 1, (3, 7)), (True, 50, 20, (0, 255))],
)
def test_other_units_learn_as_signs_do(
    rule, continuous, middle, unit, levels, generator, own_trainer
):
    keys, weight = torch.randn(2, 8, 40, generator=generator, dtype=torch.float64)
    keys = (keys - keys.mean()) / keys.std() if continuous else keys.sign()
    values, fields = ham.random_patterns(8, 8, generator=generator), []
    for shift, scale, (off, on) in ((0, 1, (-1, 1)), (middle, unit, levels)):
        start = weight * (on - off) / (20 * scale)
        layer = ham.HebbianLayer.from_weight(start, bias=-shift * start.sum(1))
        module = MemoryModule(layer, ham.MultilevelThreshold((off, on), [0]), rule)
        own_trainer(2).fit(module, loader(shift + scale * keys, torch.where(values > 0, on, off)))
        fields.append(layer(shift + scale * keys) * 2 / (on - off))
    assert (fields[0] * values).mean() > (keys @ weight.T / 5 * values).mean() + 0.1
    assert torch.allclose(*fields, atol=1e-4)


@pytest.mark.parametrize("prior", ["hebb", "covariance"])
def test_a_prior_made_from_bytes_still_learns(prior, generator, own_trainer):
    images = ham.random_patterns(8, 24, (0, 255), generator=generator).byte()
    module = MemoryModule(ham.HebbianLayer.from_patterns(images, prior=prior, fan_in=18))
    own_trainer(20, callbacks=[curves := RecallCurves([])]).fit(module, loader(images))
    recall = curves.curves["recall/one_step"]
    assert recall[0][0] < 1 == recall[20][0]


def test_a_stream_loses_no_batch(patterns, own_trainer):
    weights, bits = [], (patterns > 0).float()
    for batches in (loader(bits, bits), ((part, part) for part in bits.split(4))):
        layer = ham.HebbianLayer(24).reset_to_random(0)
        own_trainer(1, callbacks=[RecallCurves()]).fit(MemoryModule(layer), batches)
        weights.append(layer.weight)
    assert weights[0].any() and torch.equal(*weights)


def test_measures_reach_monitors_and_loggers(patterns, layer, generator, own_trainer, tmp_path):
    probes = ham.corrupt(patterns, 4, generator=generator)
    best = ModelCheckpoint(tmp_path, monitor="val/error")
    stop = EarlyStopping("recall/one_step", mode="max", stopping_threshold=0.99)
    logger = CSVLogger(tmp_path, "", "")
    trainer = own_trainer(50, callbacks=[best, stop], logger=logger, enable_checkpointing=True)
    trainer.fit(
        module := MemoryModule(layer), loader(patterns), loader(probes, patterns, batch_size=3)
    )

    assert trainer.current_epoch < 10 and torch.equal(module(patterns), patterns)
    found = trainer.callback_metrics
    assert found["val/one_step"] == pytest.approx(
        (module(probes) == patterns).all(1).float().mean()
    )
    wrong = MemoryModule.load_from_checkpoint(best.best_model_path)(probes) != patterns
    assert 0 < best.best_model_score == pytest.approx(wrong.float().mean())
    with (tmp_path / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    steps = [int(row["step"]) for row in rows if row["recall/one_step"]]
    assert steps == list(range(trainer.current_epoch + 1))
    assert {"loss", "connections", "val/settled"} < set(rows[0])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_tensorboard_gets_the_graph_curves_and_pictures(
    patterns, layer, own_trainer, tmp_path, events
):
    loggers = [CSVLogger(tmp_path), TensorBoardLogger(tmp_path, "", "", log_graph=True)]
    callbacks = [RecallCurves(np.arange(2)), MemoryPictures(), GradualPruning(6, steps=4, every=1)]
    module = MemoryModule(layer, rule=MarginRule(steps=6))
    own_trainer(3, logger=loggers, callbacks=callbacks).fit(module, loader(patterns.view(8, 4, 6)))
    run = events(tmp_path)
    assert any("HebbianLayer" in node.name for node in run.Graph().node)
    assert [point.value / 24 for point in run.Scalars("connections")] == [23, 8, 6, 6]
    assert [point.step for point in run.Scalars("generalization/settled")] == [0, 1]
    assert len(run.Scalars("loss/margin")) == 3
    assert set(run.Tags()["images"]) == {"mask", "probe_recalled_target"}


@pytest.mark.parametrize("averaging", [WeightAveraging, lambda: EMAWeightAveraging(decay=0.5)])
def test_averaging_keeps_the_levels_and_the_budget(averaging, generator, layer, own_trainer):
    patterns = ham.random_patterns(2, 24, (0, 1, 2), generator=generator)
    callbacks = [GradualPruning(15, steps=40), averaging()]
    module = MemoryModule(layer)
    own_trainer(20, callbacks=callbacks).fit(module, loader(patterns), loader(patterns))
    assert layer.mask.sum(1).tolist() == [15] * 24
    assert torch.equal(module(patterns), patterns)


@pytest.mark.parametrize("rule", RULES)
def test_connections_cleared_by_hand_stay_out_of_curves_and_rules(rule, patterns, own_trainer):
    def train(clear):
        layer, curves = ham.HebbianLayer.from_patterns(patterns[:2]), RecallCurves()
        clear(layer, slice(2, None))
        later = LambdaCallback(on_train_epoch_end=lambda *_: clear(layer, 0))
        own_trainer(2, callbacks=[curves, later]).fit(
            MemoryModule(layer, rule=rule), PatternData(patterns[:2])
        )
        return layer, curves.curves["recall/one_step"][0][0]

    by_hand, recall = train(lambda layer, inputs: layer.mask.data[:, inputs].fill_(False))
    assert recall == 0
    assert not by_hand.weight[~by_hand.mask].any() and by_hand.weight.any()


class Reversed(ham.HebbianLayer):
    def features(self, input):
        return input.flip(-1)


class Doubled(ham.HebbianLayer):
    def forward(self, input):
        return 2 * super().forward(input)


class TiesUp(ham.MultilevelThreshold):
    def forward(self, field):
        return -super().forward(-field)


class Inverted(ham.MultilevelThreshold):
    def forward(self, field):
        return -super().forward(field)


@pytest.mark.parametrize("rule", RULES)
def test_own_features_and_own_ties_are_honoured(rule, patterns, own_trainer):
    module, curves = MemoryModule(Reversed(24), TiesUp(), rule), RecallCurves([0])
    own_trainer(35, callbacks=[curves]).fit(module, loader(patterns))
    assert torch.equal(module(patterns), patterns)
    assert curves.curves["generalization/settled"][0][0] == 1

    silent = MemoryModule(Reversed(24).reset_to_random(0), TiesUp())
    found = own_trainer(1).validate(silent, loader(torch.ones(1, 24)), verbose=False)
    assert found[0]["val/one_step"] == 1


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (lambda: [Doubled(24)], "which this Doubled does not give"),
        (lambda: [ham.HebbianLayer(24), Inverted()], "which this Inverted does not"),
        (lambda: [ham.HebbianLayer(24).compact(trainable=True)], "got CompactLayer"),
        (lambda: [ham.HebbianLayer(24).requires_grad_(False)], "frozen"),
    ],
)
def test_what_a_rule_would_ignore_is_refused(rule, parts, cause, patterns, own_trainer):
    with pytest.raises(ValueError, match=cause):
        own_trainer(1).fit(MemoryModule(*parts(), rule=rule), loader(patterns))


@pytest.mark.parametrize(
    ("data", "threshold", "cause"),
    [
        (loader(torch.ones(3, 2, 4)), None, r"probes of shape \(count, 6\), or images"),
        (loader(torch.ones(3, 6), torch.arange(3)), None, "leave class labels out"),
        (loader(torch.full((3, 6), torch.nan), torch.ones(3, 6)), None, "must be finite"),
        (loader(torch.arange(300.0).view(50, 6)), None, "300 values, too many to be levels"),
        (DataLoader([{"image": torch.ones(6)}]), None, "a batch must be .* got dict"),
        (loader(torch.eye(6)), ham.MultilevelThreshold(), "only the levels -1, 1, got 0"),
        (PatternData(torch.ones(3, 2, 3)), None, "PatternData needs flat patterns"),
    ],
)
def test_data_that_does_not_suit_the_module_is_refused(data, threshold, cause, own_trainer):
    with pytest.raises(ValueError, match=cause):
        own_trainer(1).fit(MemoryModule(ham.HebbianLayer(6), threshold), data)


def test_the_logged_picture_labels_and_marks_each_error(tmp_path, monkeypatch, own_trainer, events):
    patterns = torch.tensor([[1.0] * 16, [1.0] * 13 + [-1.0] * 3])
    # Whatever it is shown, this layer recalls the first pattern.
    layer = ham.HebbianLayer.from_weight(torch.zeros(16, 16), bias=torch.ones(16))
    texts, draw_text = [], ImageDraw.text
    monkeypatch.setattr(
        ImageDraw,
        "text",
        lambda *args, **kwargs: texts.append(args[2]) or draw_text(*args, **kwargs),
    )
    logger = TensorBoardLogger(tmp_path, name="", version="")
    trainer = own_trainer(1, logger=logger, callbacks=[MemoryPictures(flips=2)])
    trainer.fit(MemoryModule(layer, rule=DeltaRule(learning_rate=0)), PatternData(patterns))

    assert texts[1:] == [
        *["probe", "2 changed", "2 changed"],
        *["recalled", "right", "3 wrong"],
        *["target", "pattern 0", "pattern 1"],
    ]
    png = events(tmp_path).Images("probe_recalled_target")[0].encoded_image_string
    red, green, _ = np.array(Image.open(io.BytesIO(png)), dtype=int).T
    # Each position is 50 pixels square.
    assert (red - green > 100).sum() // 50**2 == 2 + 2 + 3


def test_recall_curves_can_measure_another_layer(generator, own_trainer):
    class PrunedCurves(RecallCurves):
        def _layer_to_measure(self, layer):
            return ham.HebbianLayer.from_weight(layer.weight, mask=torch.zeros_like(layer.mask))

    patterns = ham.random_patterns(2, 24, generator=generator)
    module, recall = MemoryModule(ham.HebbianLayer.from_patterns(patterns)), PrunedCurves([0])
    own_trainer(1, callbacks=[recall]).fit(module, PatternData(patterns))
    assert recall.curves["connections"] == {0: [0], 1: [0]}
    assert recall.curves["generalization/one_step"][0][0] == 0
    assert torch.equal(module(patterns), patterns)
