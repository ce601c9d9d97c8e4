"""Images as grey values from 0 to 255."""

import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from hamtorch.support.files import atomic_path

SUFFIXES = (".png", ".jpg", ".jpeg")
# Masks and cameras often fill only the low bits of a 16-bit file.
_WHITES = (1, 255, 1023, 4095, 65535)


def image_paths(folder: Path) -> list[Path]:
    """The PNG and JPEG files in `folder`, with 2 before 10. Hidden and other files are left out."""
    paths = [path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES]
    paths = [path for path in paths if path.is_file() and not path.name.startswith(".")]
    if not paths:
        raise ValueError("the folder has no PNG or JPEG images")
    return sorted(
        paths,
        key=lambda path: (
            re.sub(r"\d+", lambda run: run[0].zfill(20), path.name.lower()),
            path.name,
        ),
    )


def read_images(paths: list[Path], shape: tuple[int, ...] | None, most_values: int) -> np.ndarray:
    """The images as uint8 (count, height, width), resized to `shape` if one is given."""
    images: list[np.ndarray] = []
    for path in paths:
        try:
            with Image.open(path, formats=["PNG", "JPEG"]) as image:
                height, width = shape or image.size[::-1]
                if len(paths) * height * width > most_values:
                    raise ValueError(
                        f"{len(paths):,} images of {width}x{height} are past the limit of "
                        f"{most_values:,} values; give a smaller --size"
                    )
                grey = _grey(ImageOps.exif_transpose(image))
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"{path.name} is not a readable PNG or JPEG image ({error})") from None
        if shape is not None:
            grey = grey.resize((width, height), Image.Resampling.BOX)
        images.append(np.array(grey))
        if images[-1].shape != images[0].shape:
            sizes = ["x".join(map(str, each.shape[::-1])) for each in (images[0], images[-1])]
            raise ValueError(
                f"{paths[0].name} is {sizes[0]} but {path.name} is {sizes[1]}; "
                "give --size to resize them"
            )
    deep = [pixels for pixels in images if pixels.dtype != np.uint8]
    brightest = max((pixels.max() for pixels in deep), default=0)
    white = next(white for white in _WHITES if brightest <= white)
    for pixels in deep:
        np.rint(pixels * (255 / white), out=pixels)
    return np.stack(images, dtype=np.uint8, casting="unsafe")


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Write values from 0 to 255, (height, width) or (height, width, 3), as a PNG."""
    with atomic_path(path) as scratch:
        Image.fromarray(pixels.round().astype(np.uint8)).save(scratch, "PNG")


def _grey(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow's own conversion to grey clips 16-bit values, so they are scaled afterwards.
        return Image.fromarray(np.asarray(image).astype(np.float32))
    if not image.has_transparency_data:
        return image.convert("L")
    grey, alpha = image.convert("RGBA").convert("LA").split()
    visible = np.asarray(grey)[np.asarray(alpha) > 127]
    # A white shape would vanish on the usual white background.
    canvas = Image.new("L", image.size, 0 if visible.size and visible.min() > 127 else 255)
    canvas.paste(grey, mask=alpha)
    return canvas
