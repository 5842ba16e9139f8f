"""One picture, saved in the ways that scanners and converters save it."""

import struct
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
CZI = """<ImageDocument><Metadata>
<Information><Image><SizeX>{}</SizeX><SizeY>{}</SizeY></Image></Information>
<Scaling><Items><Distance Id="X"><Value>5e-7</Value></Distance>
<Distance Id="Y"><Value>5e-7</Value></Distance></Items></Scaling></Metadata></ImageDocument>"""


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


def _element(group, number, kind, value):
    if kind in ("US", "UL"):
        value = value.to_bytes(2 if kind == "US" else 4, "little")
    elif isinstance(value, str):
        value = (value + ("\0" if kind == "UI" else " ") * (len(value) % 2)).encode()
    elif kind == "SQ":
        value = struct.pack("<HHI", 0xFFFE, 0xE000, len(value)) + value
    layout = "<HH2s2xI" if kind in ("SQ", "OB") else "<HH2sH"
    return struct.pack(layout, group, number, kind.encode(), len(value)) + value


def dicom(path, pixels, mpp, tile=128):
    """One level of a series, padded to whole tiles as Philips does."""
    pixels = np.pad(pixels, [(0, -n % tile) for n in pixels.shape[:2]] + [(0, 0)], "maximum")
    height, width, _ = pixels.shape
    frames = pixels.reshape(height // tile, tile, width // tile, tile, 3).swapaxes(1, 2)
    slide_class, spacing = "1.2.840.10008.5.1.4.1.1.77.1.6", f"{mpp / 1000}\\{mpp / 1000}"
    meta = _element(2, 2, "UI", slide_class) + _element(2, 0x10, "UI", "1.2.840.10008.1.2.1")
    bits = {0x100: 8, 0x101: 8, 0x102: 7, 0x103: 0}
    elements = [
        (8, 8, "CS", "ORIGINAL\\PRIMARY\\VOLUME\\NONE"),
        (8, 0x16, "UI", slide_class),
        (8, 0x18, "UI", f"1.2.3.{width}"),
        (0x20, 0xE, "UI", "1.2.3"),
        (0x20, 0x9311, "CS", "TILED_FULL"),
        (0x28, 2, "US", 3),
        (0x28, 4, "CS", "RGB"),
        (0x28, 6, "US", 0),
        (0x28, 8, "IS", str(height * width // tile**2)),
        *((0x28, n, "US", value) for n, value in {0x10: tile, 0x11: tile, **bits}.items()),
        (0x48, 6, "UL", width),
        (0x48, 7, "UL", height),
        (0x5200, 0x9229, "SQ", _element(0x28, 0x9110, "SQ", _element(0x28, 0x30, "DS", spacing))),
        (0x7FE0, 0x10, "OB", frames.tobytes()),
    ]
    start = bytes(128) + b"DICM" + _element(2, 0, "UL", len(meta)) + meta
    Path(path).write_bytes(start + b"".join(_element(*own) for own in elements))


def czi(path, pixels, jpeg_xr=False):
    """One tile at 0.5 µm/px."""

    def segment(name, body):
        return struct.pack("<16sqq", name, len(body), len(body)) + body

    height, width, _ = pixels.shape
    data = imagecodecs.jpegxr_encode(pixels) if jpeg_xr else pixels[..., ::-1].tobytes()
    entry = struct.pack("<2siqii6xi", b"DV", 3, 544, 0, 4 * jpeg_xr, 2)
    for axis, side in ((b"X", width), (b"Y", height)):
        entry += struct.pack("<4siifi", axis, 0, side, 0, side)
    head = (struct.pack("<iiq", 0, 0, len(data)) + entry).ljust(256, b"\0")
    xml = CZI.format(width, height).encode()
    parts = [
        segment(b"ZISRAWSUBBLOCK", head + data),
        segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", 1) + entry),
        segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml),
        segment(b"ZISRAWATTDIR", bytes(256)),
    ]
    places = 544 + np.cumsum([len(part) for part in parts[:3]])
    start = segment(b"ZISRAWFILE", struct.pack("<i48xqq4xq432x", 1, *places))
    Path(path).write_bytes(start + b"".join(parts))


def retag(path, page=0, **values):
    with tifffile.TiffFile(path, mode="r+") as file:
        for name, value in values.items():
            file.pages[page].tags[name].overwrite(value)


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
    "plain.czi": czi,
}
