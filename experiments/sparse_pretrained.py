"""Trained Transformers models made sparse, beside `torch.nn.utils.prune`. It downloads them."""

import copy
import itertools
import math
import tempfile
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

import hamtorch as ham
from experiments.common import best_times, command_line, report, timed
from experiments.data import sentences
from hamtorch.support.files import new_run_folder

Tokens = Mapping[str, Tensor]
_ENCODER, _LANGUAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
_CALIBRATION, _TEST, _BATCH = 256, 512, 32


def pretrained(name: str, length: int) -> tuple[nn.Module, partial]:
    """The model, and the function from sentences to its input."""
    # Imported here, as it takes seconds.
    import transformers

    kind = transformers.AutoModel if name == _ENCODER else transformers.AutoModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
    model = kind.from_pretrained(name, use_cache=False).eval()
    return model, partial(tokenizer, max_length=length, **options)


def torch_pruned(dense: nn.Module, density: float) -> nn.Module:
    """A copy in which the layers that `sparsify` converts keep their largest weights."""
    model = copy.deepcopy(dense)
    for row in ham.summary(model):
        if row.state == "dense":
            prune.l1_unstructured(model.get_submodule(row.name), "weight", 1 - density)
    return model


def pooled(states: Tensor, tokens: Tokens) -> Tensor:
    return nn.functional.normalize((states * tokens["attention_mask"].unsqueeze(-1)).sum(1))


@torch.no_grad()
def cosine(model: nn.Module, dense: nn.Module, tokens: Tokens) -> float:
    ours, wanted = (pooled(each(**tokens).last_hidden_state, tokens) for each in (model, dense))
    return float((ours * wanted).sum(1).mean())


@torch.no_grad()
def perplexity(model: nn.Module, tokens: Tokens) -> float:
    labels = tokens["input_ids"].where(tokens["attention_mask"].bool(), -100)
    total = 0.0
    for ids, wanted in zip(tokens["input_ids"].split(_BATCH), labels.split(_BATCH), strict=True):
        total += model(ids, labels=wanted).loss.item() * int((wanted[:, 1:] >= 0).sum())
    return math.exp(total / int((labels[:, 1:] >= 0).sum()))


@torch.no_grad()
def speed_and_size(model: nn.Module, dense: nn.Module, tokens: Tokens) -> list[str]:
    """How many times as fast as `dense` it is on a batch and on one sentence, and its file's MB."""
    figures = []
    for count in (_BATCH, 1):
        batch = {name: values[:count] for name, values in tokens.items()}
        times = best_times(
            {"ours": partial(model, **batch), "dense": partial(dense, **batch)}, 4, 3
        )
        figures.append(f"{times['dense'] / times['ours']:.2f}")
    with tempfile.TemporaryDirectory() as folder:
        ham.save(model, path := Path(folder, "model.safetensors"))
        return [*figures, f"{path.stat().st_size / 1e6:.1f}"]


def encoder_rows(seeds: int) -> Iterator[list[str]]:
    dense, encode = pretrained(_ENCODER, 24)
    for density in (0.5, 0.25, 0.1):
        by_torch, cosines, times = torch_pruned(dense, density), [], []
        for seed in range(seeds):
            texts = sentences(seed)
            data, test = encode(texts[:_CALIBRATION]), encode(texts[-_TEST:])
            model, seconds = timed(partial(ham.sparsify, copy.deepcopy(dense), density, data=data))
            cosines.append((cosine(by_torch, dense, test), cosine(model, dense, test)))
            times.append(seconds)
        theirs, ours = zip(*cosines, strict=True)
        spread = f"{mean(ours):.3f} ({min(ours):.3f}-{max(ours):.3f})"
        figures = f"{mean(theirs):.2f}", spread, f"{max(times):.0f}"
        yield [f"{density:.0%}", *figures, *speed_and_size(model, dense, test)]


def distilled_rows(seconds: float, rate: float = 1e-3) -> Iterator[list[str]]:
    """The encoder at 10%, trained for so long on the dense one's token states."""
    dense, encode = pretrained(_ENCODER, 24)
    texts = sentences(0)
    tokens, test = encode(texts[:-_TEST]), encode(texts[-_TEST:])
    model = ham.sparsify(copy.deepcopy(dense), 0.1, data=encode(texts[:_CALIBRATION]))
    yield ["dense", "1", *speed_and_size(dense, dense, test)]
    yield ["refitted", f"{cosine(model, dense, test):.3f}", *speed_and_size(model, dense, test)]

    def batch_of(rows: Tensor) -> Tokens:
        return {name: values[rows] for name, values in tokens.items()}

    def loss_of(rows: Tensor) -> Tensor:
        batch, wanted = batch_of(rows), targets[rows]
        states = model(**batch).last_hidden_state
        of_tokens = 1 - torch.cosine_similarity(states, wanted, -1)[batch["attention_mask"].bool()]
        return of_tokens.mean() - (pooled(states, batch) * pooled(wanted, batch)).sum(1).mean()

    deadline, everything = time.perf_counter() + seconds, torch.arange(len(texts) - _TEST)
    with torch.no_grad():
        targets = torch.cat([dense(**batch_of(rows))[0] for rows in everything.split(_BATCH)])
    model.embeddings.requires_grad_(False)
    step_time = best_times({"step": lambda: loss_of(everything[:_BATCH]).backward()})["step"]
    # The optimiser and the rewiring take the rest.
    steps = int(0.75 * (deadline - time.perf_counter()) / step_time)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.05)
    rewirer = ham.Rewirer(model, optimizer, steps)
    epochs = (torch.randperm(len(everything)).split(_BATCH) for _ in itertools.count())
    for rows in itertools.islice(itertools.chain.from_iterable(epochs), steps):
        optimizer.zero_grad()
        loss_of(rows).backward()
        optimizer.step()
        schedule.step()
        rewirer.step()
    name = f"distilled: {steps:,} steps, {time.perf_counter() - deadline + seconds:.0f} s"
    yield [name, f"{cosine(model, dense, test):.3f}", *speed_and_size(model, dense, test)]


def language_model_rows() -> Iterator[list[str]]:
    dense, encode = pretrained(_LANGUAGE_MODEL, 32)
    texts = sentences(0)
    data, test = encode(texts[:_CALIBRATION]), encode(texts[-_TEST // 2 :])
    batches = [
        {name: values[rows] for name, values in data.items()}
        for rows in torch.arange(_CALIBRATION).split(_BATCH)
    ]
    yield ["100%", "", f"{perplexity(dense, test):.0f}", "", *speed_and_size(dense, dense, test)]
    for density in (0.5, 0.2):
        model, seconds = timed(partial(ham.sparsify, copy.deepcopy(dense), density, data=batches))
        scores = (
            f"{perplexity(each, test):,.0f}" for each in (torch_pruned(dense, density), model)
        )
        yield [f"{density:.0%}", *scores, f"{seconds:.0f}", *speed_and_size(model, dense, test)]


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("case", choices=["encoder", "distilled", "language-model"])
    args = parser.parse_args()
    path = new_run_folder(args.logdir, f"sparse-{args.case}") / "results.md"
    torch.manual_seed(0)
    speeds = [f"Times as fast, batch of {_BATCH}", "One sentence", "File, MB"]
    refitting = ["Kept", "torch's prune", "sparsify", "Seconds", *speeds]
    if args.case == "encoder":
        report(path, refitting, encoder_rows(1 if args.quick else 3))
    elif args.case == "distilled":
        report(path, ["Model", "Cosine", *speeds], distilled_rows(60 if args.quick else 600))
    else:
        report(path, refitting, language_model_rows())


if __name__ == "__main__":
    main()
