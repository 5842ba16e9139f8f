"""One picture, saved in the ways that scanners and converters save it."""

from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from pathcli.slides.sample import write_pyramid

LEICA = """<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="9000000" sizeY="9000000"><image>
<device model="Leica SCN400" version="1"/>
<pixels sizeX="{0}" sizeY="{1}"><dimension sizeX="{0}" sizeY="{1}" r="0" ifd="0"/></pixels>
<view sizeX="{2}" sizeY="{3}" offsetX="{4}" offsetY="{5}"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
<illuminationSettings><illuminationSource>brightfield</illuminationSource>
</illuminationSettings></scanSettings></image></collection></scn>"""


def tiff(path, pixels, mpp=0.5, **options):
    resolution = {"resolution": 1e4 / np.broadcast_to(mpp, 2), "resolutionunit": "centimeter"}
    tifffile.imwrite(path, pixels, **{"photometric": "rgb", **resolution, **options})
    return Path(path)


def ome(path, pixels, axes, mpp=0.5, described=(), **options):
    """With a half-size level under it, and no resolution tags."""
    metadata = {"axes": axes, "PhysicalSizeX": mpp, "PhysicalSizeY": mpp, **dict(described)}
    half = pixels[tuple(slice(None, None, 2 if axis in "XY" else 1) for axis in axes)]
    options = {"tile": (64, 64), "compression": "deflate", "photometric": "rgb", **options}
    with tifffile.TiffWriter(path, ome=True, bigtiff=True) as file:
        file.write(pixels, subifds=1, metadata=metadata, **options)
        file.write(half, subfiletype=1, **options)
    return Path(path)


def aperio(path, pixels, mpp="0.5", **options):
    text = f"Aperio Image Library v12\n{pixels.shape[1]}x{pixels.shape[0]}|AppMag = 20|MPP = {mpp}"
    options = {"compression": "jpeg", "tile": (240, 240), **options}
    tifffile.imwrite(path, pixels, photometric="rgb", description=text, metadata=None, **options)
    return Path(path)


def leica(path, pixels, offset=(700, 300), compression="deflate"):
    """At 0.5 µm/px, somewhere on a larger slide, as its bounds tell."""
    size = pixels.shape[1::-1]
    text = LEICA.format(*size, *(500 * n for n in (*size, *offset)))
    options = {"tile": (64, 64), "compression": compression, "metadata": None}
    return tiff(path, pixels, description=text, **options)


def _planes(pixels):
    return np.moveaxis(pixels, 2, 0)


def _opaque(pixels):
    return np.dstack([pixels, np.full(pixels.shape[:2], np.iinfo(pixels.dtype).max, pixels.dtype)])


def _deep(pixels, factor):
    return pixels.astype(np.uint16) * factor


def _pillow(mode):
    return lambda path, pixels: Image.fromarray(pixels).convert(mode).save(path, dpi=(50800,) * 2)


def _deep_png(factor):
    return lambda path, pixels: path.write_bytes(imagecodecs.png_encode(_deep(pixels, factor)))


_BGR = {"Channel": {"Name": ["Blue", "Green", "Red"]}}
LOSSLESS = {
    "rgb.png": _pillow("RGB"),
    "rgba.PNG": _pillow("RGBA"),
    "16-bit.png": _deep_png(257),
    "12-bit.png": _deep_png(16),
    "8-in-16-bit.png": _deep_png(1),
    "cmyk.tif": _pillow("CMYK"),
    "one-strip.tif": tiff,
    "strips.tif": lambda path, x: tiff(path, x, rowsperstrip=7),
    "lzw.TIF": lambda path, x: tiff(path, x, compression="lzw", predictor=True, rowsperstrip=50),
    "rgba.tif": lambda path, x: tiff(path, _opaque(x), tile=(32, 48)),
    "16-bit-rgba.tif": lambda path, x: tiff(path, _opaque(_deep(x, 257))),
    "16-bit.tif": lambda path, x: tiff(path, _deep(x, 256), byteorder=">"),
    "12-bit.tif": lambda path, x: tiff(path, _deep(x, 16), tile=(64, 64), compression="zstd"),
    "32-bit.tif": lambda path, x: tiff(path, x.astype(np.uint32) << 24),
    "masked.tif": lambda path, x: tiff(path, _opaque(_opaque(x)), extrasamples=[0, 0]),
    "float.tif": lambda path, x: tiff(path, x.astype(np.float32) / 255),
    "planar.tif": lambda path, x: tiff(path, _planes(x), planarconfig="separate"),
    "big.btf": lambda path, x: tiff(path, x, bigtiff=True, tile=(256, 256)),
    "imagej.tif": lambda path, x: tifffile.imwrite(
        path, x, imagej=True, resolution=(2, 2), metadata={"unit": "micron"}
    ),
    "pyramid.tiff": lambda path, x: write_pyramid(path, x, 0.5, "deflate"),
    "rgb.ome.tif": lambda path, x: ome(path, x, "YXS"),
    "planar.ome.tif": lambda path, x: ome(path, _planes(x), "SYX", planarconfig="separate"),
    "16-bit-channels.ome.tiff": lambda path, x: ome(
        path, _planes(_deep(x, 257)), "CYX", photometric="minisblack"
    ),
    "bgr.ome.tif": lambda path, x: ome(
        path, _planes(x)[::-1], "CYX", described=_BGR, photometric="minisblack"
    ),
    "deflate.svs": lambda path, x: aperio(path, x, compression="deflate"),
    "bounds.scn": leica,
}
