"""A small slide to try pathcli on, restained from the colon section that scikit-image ships."""

from pathlib import Path

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from pathcli.errors import UsageError
from pathcli.runtime.files import PathLike, replacing

SAMPLE_MPP = 0.5
HAEMATOXYLIN, EOSIN = np.array([0.65, 0.85, 0.35]), np.array([0.12, 0.75, 0.30])


def write_sample(path: PathLike = "sample.tiff") -> Path:
    """Write the sample slide, a tiled TIFF pyramid with its pixel size, and return its path."""
    target = Path(path)
    if target.suffix.lower() not in (".tif", ".tiff"):
        raise UsageError(f"the sample is a TIFF; end {target} in .tiff")
    if target.exists():
        raise UsageError(f"{target} exists; choose another name")
    field = sample_field()
    tissue = np.pad(field, ((0, len(field)), (0, len(field)), (0, 0)), "symmetric")
    slide = np.pad(tissue, ((128, 128), (192, 192), (0, 0)), constant_values=244)
    with replacing(target) as temporary:
        write_pyramid(temporary, slide, SAMPLE_MPP)
    return target


def sample_field() -> NDArray[np.uint8]:
    """The picture's haematoxylin is kept, and its DAB becomes eosin."""
    from skimage import color, data

    blue, _, brown = np.moveaxis(color.rgb2hed(data.immunohistochemistry()), 2, 0)
    blue, brown = (stain / np.percentile(stain, 99) for stain in (blue, brown))
    density = (
        1.5 * blue[..., None] ** 2 * HAEMATOXYLIN + (0.8 * brown + 0.3 * blue)[..., None] * EOSIN
    )
    return (244 * np.exp(-density)).astype(np.uint8)


def write_pyramid(
    path: Path, pixels: NDArray[np.uint8], mpp: float, compression: str = "jpeg"
) -> None:
    """Levels four times apart, as a scanner writes them."""
    image, downsample = Image.fromarray(pixels), 1
    with tifffile.TiffWriter(path) as tiff:
        while downsample == 1 or min(image.size) >= 64:
            tiff.write(
                np.asarray(image),
                tile=(256, 256),
                photometric="rgb",
                compression=compression,
                compressionargs={"level": 85} if compression == "jpeg" else None,
                resolution=(1e4 / mpp / downsample,) * 2,
                resolutionunit="centimeter",
                subfiletype=int(downsample > 1),
                metadata=None,
            )
            image, downsample = image.reduce(4), downsample * 4
