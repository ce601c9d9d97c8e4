"""Lightning's DDP on two real processes. This file is also the program that they run."""

import subprocess
import sys

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader, DistributedSampler

import hamtorch as ham
from hamtorch import training


def train_each(devices):
    """Each case's state and measures, after training on the same batches split among `devices`."""
    results = {}
    patterns = ham.random_patterns(6, 20, (0, 1), generator=torch.Generator().manual_seed(0))
    cases = {
        "delta": (training.DeltaRule(), []),
        "margin": (
            training.MarginRule(steps=12),
            [training.GradualPruning(12, 8, every=2)],
        ),
        "recall": (training.RecallRule(steps=12, depth=2, probes=64), [training.Rewiring(240)]),
    }
    cases["compact"] = cases["recall"][0], [training.Rewiring(240)]
    for name, (rule, callbacks) in cases.items():
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=devices,
            strategy="ddp" if devices > 1 else "auto",
            max_epochs=6,
            check_val_every_n_epoch=6,
            enable_model_summary=False,
            callbacks=[*callbacks, EarlyStopping("recall/one_step", mode="max", patience=20)],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        rank = trainer.strategy.cluster_environment.local_rank() if devices > 1 else 0
        layer = ham.HebbianLayer(20, bias=True, generator=torch.Generator().manual_seed(rank))
        layer = layer.compact(trainable=True) if name == "compact" else layer
        sampler = DistributedSampler(patterns, devices, rank, shuffle=False)
        batches = DataLoader(patterns, 4 // devices, sampler=sampler)
        module = training.MemoryModule(layer, ham.MultilevelThreshold((0, 1)), rule)
        trainer.fit(module, batches, DataLoader(patterns, 4))
        results[name] = module.state_dict(), dict(trainer.callback_metrics)
    return rank, results


def test_two_processes_train_the_network_that_one_would(tmp_path):
    # This goes first, so that the two processes find the kernels compiled.
    _, alone = train_each(1)
    done = subprocess.run(
        [sys.executable, __file__], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, alone, rtol=1e-3, atol=1e-4)
    assert first["delta"][1]["val/settled"] == 1
    assert {first[name][1]["connections"].item() for name in ("margin", "recall", "compact")} == {
        240
    }


if __name__ == "__main__":
    rank, results = train_each(2)
    torch.save(results, f"{rank}.pt")
    torch.distributed.barrier()
