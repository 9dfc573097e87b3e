"""Decode, normalize and encode image files."""

from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from pillow_heif import register_heif_opener

from omnimask.errors import InputError

register_heif_opener()

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "HEIF", "AVIF")  # none of these decoders starts a subprocess
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
MAX_ASPECT_RATIO = 20  # resizing precedes cropping, so memory use grows with the aspect ratio
DEFAULT_QUALITY = 95


def read_image(data: bytes, max_megapixels: float) -> Image.Image:
    """Decode the RGB image that a viewer would show: EXIF orientation applied, and composited over white."""
    return convert_to_rgb(open_image(data, max_megapixels))


def open_image(data: bytes, max_megapixels: float) -> Image.Image:
    """Decode an image in the file's own mode, with its EXIF orientation applied."""
    try:
        image: Image.Image = Image.open(BytesIO(data), formats=FORMATS)
        _validate_size(*image.size, max_megapixels)
        image.load()
    except UnidentifiedImageError:
        raise InputError(f"The image is not in a known format: {', '.join(FORMATS)}.") from None
    except Image.DecompressionBombError:
        raise InputError(f"Image size exceeds max_megapixels={max_megapixels:g}.") from None
    except InputError:
        raise
    except Exception as error:  # each Pillow plugin raises its own exception types
        raise InputError(f"The image cannot be decoded: {error}") from None
    return apply_exif_orientation(image)


def write_image(image: Image.Image, file_format: str, quality: int | None = None) -> bytes:
    file = BytesIO()
    image.save(file, file_format, quality=DEFAULT_QUALITY if quality is None else quality, compress_level=3)
    return file.getvalue()


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Rotate or flip `image` according to its EXIF orientation.

    `ImageOps.exif_transpose` is not used, because it rewrites every tag and fails on a tag of the wrong type.
    """
    try:
        return image.transpose(TRANSPOSE_BY_ORIENTATION[image.getexif()[ExifTags.Base.Orientation]])
    except Exception:  # there is no orientation, or the tags are corrupt, which viewers also ignore
        return image


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert any mode to 8-bit RGB, compositing transparent pixels over white."""
    if image.mode.startswith(("I", "F")):
        image = _scale_grayscale_to_8_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def get_transparency_mask(image: Image.Image) -> Image.Image:
    """Return a mask that is 255 where `image` is fully transparent, and 0 elsewhere."""
    return image.convert("RGBA").getchannel("A").point([255] + [0] * 255)


def resize_with_padding(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Resize `image` to fit `size` at its own aspect ratio, and pad it with the median color of its border."""
    if image.size == size:
        return image
    pixels = np.asarray(image)
    border_color = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)
    scale = min(np.divide(size, image.size))
    width, height = (max(1, round(side * scale)) for side in image.size)
    resized = image.resize((width, height), Image.Resampling.BICUBIC)
    padded = Image.new("RGB", size, tuple(border_color.astype(int).tolist()))
    padded.paste(resized, ((size[0] - width) // 2, (size[1] - height) // 2))
    return padded


def _scale_grayscale_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit, 32-bit or floating-point grayscale, which `Image.convert` would clip."""
    values = np.nan_to_num(np.asarray(image))
    # Only 16-bit modes define their range. For the others, use the smallest common range that holds the values.
    white_levels = [65_535] if image.mode.startswith("I;16") else [1, 255, 65_535, 2**31]
    white_level = next((level for level in white_levels if values.max() <= level), values.max())
    scaled = (values.clip(0) / np.float32(white_level / 255)).round().astype(np.uint8)
    scaled[values == image.info.get("transparency")] = 255
    return Image.fromarray(scaled)


def _validate_size(width: int, height: int, max_megapixels: float) -> None:
    if width * height > max_megapixels * 1e6:
        raise InputError(f"Image size {width} x {height} exceeds max_megapixels={max_megapixels:g}.")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InputError(f"Image size {width} x {height} exceeds the maximum aspect ratio of {MAX_ASPECT_RATIO}:1.")
