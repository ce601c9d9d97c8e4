"""The README's picture: colour patches, damaged in three ways, and what a memory recalls."""

import io

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

import hamtorch as ham
from experiments.common import start
from hamtorch.io.images import write_image
from hamtorch.plots.sheets import contact_sheet
from hamtorch.support.seeds import seeded

_SIDE, _STRIDE = 106, 26
_SHOWN = (89, 409, 137, 383, 196, 430, 68, 452)


def _as_jpeg(pictures: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    Image.fromarray(pictures[0].numpy()).save(file := io.BytesIO(), "JPEG", quality=2)
    return torch.from_numpy(np.array(Image.open(file)))[None]


def main() -> None:
    folder, _ = start("colour-picture", __doc__)
    photos = torch.from_numpy(np.stack(load_sample_images().images))
    patches = (
        photos.unfold(1, _SIDE, _STRIDE).unfold(2, _SIDE, _STRIDE).flatten(0, 2).movedim(1, -1)
    )
    memory = ham.store(patches)
    kinds = ham.damage.changed(0.5), ham.damage.square(60), ham.damage.gaussian(0.4), _as_jpeg
    probes = torch.cat(
        [
            kinds[turn % 4](patches[None, place], seeded(0, turn))
            for turn, place in enumerate(_SHOWN)
        ]
    )
    states = memory.recall(probes).state
    exact = int((states == patches[list(_SHOWN)]).flatten(1).all(1).sum())
    print(f"{memory}: {exact} of {len(probes)} exact")
    sheet = contact_sheet([probes, states], memory.levels.values, memory.shape)
    write_image(folder / "colour.png", 255 * sheet.numpy())


if __name__ == "__main__":
    main()
