"""Large files to time `read_patterns` on, and the libraries that users would call themselves."""

from functools import partial

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_sample_images


def with_pillow(folder):
    return np.stack([np.asarray(Image.open(path)) for path in sorted(folder.iterdir())])


def table_readers(path, header=False):
    loadtxt = partial(np.loadtxt, path, delimiter=",", skiprows=int(header))
    return {
        "np.loadtxt": loadtxt,
        "pandas": lambda: pd.read_csv(path, header=0 if header else None).to_numpy(),
    }


def cases(folder, count):
    """Each case's name and path, and the other ways to read it."""
    random = np.random.default_rng(0)
    greys = (random.integers(0, 256, (count, 784)) * (random.random((count, 784)) < 0.3)).astype(
        "u1"
    )
    table = pd.DataFrame(greys).add_prefix("pixel")
    table.insert(0, "label", random.integers(0, 10, count))
    table.to_csv(path := folder / "greys.csv", index=False)
    yield f"CSV, {count:,} x 784 greys, header and labels", path, table_readers(path, header=True)
    np.savetxt(path := folder / "real.csv", random.normal(size=(count // 4, 384)), "%.6f", ",")
    yield f"CSV, {count // 4:,} x 384 decimals", path, table_readers(path)
    np.savetxt(path := folder / "bits.csv", greys > 0, "%d", ",")
    yield f"CSV, {count:,} x 784 bits", path, table_readers(path)
    np.savetxt(path := folder / "small.csv", greys[:10, :100] > 0, "%d", ",")
    yield "CSV, 10 x 100 bits", path, table_readers(path)
    np.save(path := folder / "greys.npy", np.tile(greys, (6, 1)).astype("f4"))
    yield f".npy, {6 * count:,} x 784 float32", path, {"np.load": partial(np.load, path)}
    (path := folder / "icons").mkdir()
    for number, row in enumerate(greys[: count // 4]):
        Image.fromarray(row.reshape(28, 28)).save(path / f"{number}.png")
    yield f"{count // 4:,} PNGs of 28 x 28", path, {"Pillow": partial(with_pillow, path)}
    (path := folder / "photos").mkdir()
    for number in range(count // 200):
        photo = np.roll(load_sample_images().images[number % 2], 9 * number, 1)
        Image.fromarray(photo).save(path / f"{number}.jpg", quality=90)
    yield f"{count // 200} JPEGs of 640 x 427", path, {"Pillow": partial(with_pillow, path)}
