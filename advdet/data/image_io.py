"""Finding, decoding and converting images."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from advdet.data.file_discovery import find_files
from advdet.errors import UserError, wrap_parse_errors
from advdet.utils import console

IMAGE_SUFFIXES = tuple(".jpg .jpeg .jfif .png .bmp .webp .avif .tif .tiff .ppm .pgm".split())
# Whatever its name, no file reaches a decoder such as PostScript's, which would execute it.
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "AVIF", "TIFF", "PPM", "GIF")
MAX_PIXEL_COUNT = 150_000_000
_MASK_DIRECTORY_NAMES = ("segmentationclass", "segmentationobject")
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # EXIF values that exchange width and height

# `check_pixel_count` raises an error instead.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class ImageSizes(NamedTuple):
    """The (width, height) of an image file, before and after applying its EXIF orientation."""

    stored: tuple[int, int]
    upright: tuple[int, int]


def find_images(path: Path, keep_aliases: bool = False) -> list[Path]:
    """Return `path` if it is a file, or else the images below it, as `find_files` does.

    Raises:
        UserError: `path` does not exist or contains no image.
    """
    if path.is_file():
        return [path]
    files = find_files(path, (*IMAGE_SUFFIXES, ".heic"), keep_aliases)
    image_paths = [file for file in files if file.suffix.lower() != ".heic"]
    if heic_count := len(files) - len(image_paths):
        console.log_info(f"{path}: {heic_count} HEIC files are skipped; convert them to JPEG.")
    if not image_paths:
        raise UserError(f"{path} contains no images; expected {', '.join(IMAGE_SUFFIXES)} files.")
    return image_paths


def is_segmentation_mask(path: Path) -> bool:
    """Return whether an image file is in Pascal VOC's SegmentationClass or SegmentationObject."""
    return any(part.lower().startswith(_MASK_DIRECTORY_NAMES) for part in path.parts[-3:-1])


def read_image(
    file: Path | IO[bytes], stated_size: tuple[int, int] | None = None, name: object = None
) -> Image.Image:
    """Decode an image to 8-bit RGB, and apply its EXIF orientation.

    Args:
        file: A path or a binary stream.
        stated_size: The (width, height) that the annotations state. If it is the stored size and
            not the upright size, the orientation is not applied.
        name: Identifies the image in error messages. Defaults to `file`.

    Raises:
        UserError: The image cannot be decoded, is too large, or does not have `stated_size`.
    """
    name = name or file
    with _open_image(file, name) as stored_image:
        image = ImageOps.exif_transpose(stored_image)
        if stated_size and stated_size != image.size:
            check_stated_size(name, ImageSizes(stored_image.size, image.size), stated_size)
            image = stored_image
        return _convert_mode_to_rgb(image)


def read_image_sizes(path: Path) -> ImageSizes:
    """Return the sizes in an image file's header."""
    with _open_image(path, path) as image:
        return _get_sizes(image)


def verify_image_file(path: Path) -> ImageSizes:
    """Decode an image file at the lowest available resolution, and return its full sizes.

    Raises:
        UserError: `read_image` would fail.
    """
    with _open_image(path, path) as image:
        sizes = _get_sizes(image)
        image.draft("L", (1, 1))  # JPEG only: 1/8 scale, which still parses the whole stream
        image.load()
        _check_mode(image)
        return sizes


def check_stated_size(name: object, sizes: ImageSizes, stated_size: tuple[int, int]) -> None:
    """Raise `UserError` unless `stated_size` is the stored or the upright size of an image."""
    if stated_size not in sizes:
        raise UserError(
            f"{name} is {sizes.stored} pixels, but its annotations state {stated_size}; "
            "restore the image that was annotated, or correct the annotations."
        )


def check_pixel_count(name: object, width: int, height: int) -> None:
    """Raise `UserError` if an image has more than `MAX_PIXEL_COUNT` pixels."""
    if width * height > MAX_PIXEL_COUNT:
        raise UserError(
            f"{name} has {width * height:,} pixels, and the limit is {MAX_PIXEL_COUNT:,}; "
            "downscale it."
        )


def convert_to_rgb_image(
    image: np.ndarray | Image.Image, name: object = "The image"
) -> Image.Image:
    """Convert an array or a Pillow image to an 8-bit RGB image, dropping any alpha channel.

    Args:
        image: A Pillow image, or an array [H, W] or [H, W, C] with C in (1, 3, 4), either uint8
            or floating point in [0, 1].
        name: Identifies the image in error messages.

    Raises:
        UserError: The shape, dtype or value range is unsupported.
    """
    if isinstance(image, Image.Image):
        with wrap_parse_errors(name, "a usable image"):
            return _convert_mode_to_rgb(ImageOps.exif_transpose(image))
    array = np.asarray(image)
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise UserError(f"{name} has shape {array.shape}; expected [height, width, 3].")
    check_pixel_count(name, *array.shape[:2])
    is_float = array.dtype.kind == "f"
    if is_float and 0 <= array.min() <= array.max() <= 1:
        array = np.rint(array * 255).astype(np.uint8)
    if array.dtype != np.uint8:
        value_range = f" and range [{array.min():g}, {array.max():g}]" if is_float else ""
        raise UserError(
            f"{name} has dtype {array.dtype}{value_range}; "
            "expected uint8, or floating point in [0, 1]."
        )
    return _convert_mode_to_rgb(
        Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    )


@contextmanager
def _open_image(file: Path | IO[bytes], name: object) -> Iterator[Image.Image]:
    with wrap_parse_errors(name, "a readable image", SyntaxError, Image.DecompressionBombError):
        try:
            image = Image.open(file, formats=IMAGE_FORMATS)
        except UnidentifiedImageError as error:
            raise ValueError(f"its format is none of {', '.join(IMAGE_FORMATS)}") from error
        with image:
            check_pixel_count(name, image.width, image.height)
            yield image


def _get_sizes(image: Image.Image) -> ImageSizes:
    # Pillow's TIFF decoder applies the orientation itself, and reports the upright size.
    orientation = None if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation)
    is_transposed = orientation in _TRANSPOSING_ORIENTATIONS
    return ImageSizes(image.size, image.size[::-1] if is_transposed else image.size)


def _check_mode(image: Image.Image) -> None:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no known range; save it with 8 or 16 bits")


def _convert_mode_to_rgb(image: Image.Image) -> Image.Image:
    _check_mode(image)
    if image.mode.startswith("I"):  # 16-bit grayscale, which Pillow would clip instead of scaling
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    image.info.pop("transparency", None)  # dropped, like an alpha channel
    return image.convert("RGB")
