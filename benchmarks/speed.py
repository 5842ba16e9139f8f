"""Time the whole `pathcli detect` process beside InstanSeg's bare network, on the same area.

pip install instanseg-torch
python benchmarks/speed.py [--images FOLDER_OF_40X_FIELDS]
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from pathcli.runtime.allocator import keep_freed_memory

PATHCLI = [sys.executable, "-m", "pathcli"]
SLIDE_MPP = 0.25
TILE_PX = 256


def write_slide(path, area_mm2, images, canvas_px=0, pyramid=True):
    """Solid tissue at 40x in a JPEG pyramid: a mosaic of the given fields, or of the sample.

    It may lie on a larger canvas of flat glass.
    """
    import imagecodecs
    import numpy as np
    import tifffile
    from PIL import Image

    from pathcli.slides.opening import list_slides
    from pathcli.slides.sample import sample_field

    fields = (
        [Image.open(p).convert("RGB") for p in list_slides(images)]
        if images
        else [Image.fromarray(sample_field()).resize((1024, 1024))]
    )
    step = min(min(field.size) for field in fields) // 64 * 64
    side = round(area_mm2**0.5 * 1000 / SLIDE_MPP)
    size, start = max(side, canvas_px), canvas_px // 3
    chosen = np.random.default_rng(0).integers(len(fields), size=(side // step + 1,) * 2)
    glass = imagecodecs.jpeg_encode(np.full((TILE_PX, TILE_PX, 3), 243, np.uint8), 85)

    def tiles(shrink):
        small = np.stack([field.crop((0, 0, step, step)).reduce(shrink) for field in fields])
        places = np.arange(math.ceil(size // shrink / TILE_PX) * TILE_PX) - start // shrink
        inside = ((places >= 0) & (places < side / shrink)).reshape(-1, TILE_PX)
        block, within = np.divmod(places.clip(0, (side - 1) // shrink), step // shrink)
        for row, column in np.ndindex(len(inside), len(inside)):
            if not (inside[row].any() and inside[column].any()):
                yield glass
                continue
            y, x = (slice(n * TILE_PX, (n + 1) * TILE_PX) for n in (row, column))
            tile = small[chosen[block[y, None], block[x]], within[y, None], within[x]]
            tile[~inside[row]] = tile[:, ~inside[column]] = 243
            yield imagecodecs.jpeg_encode(tile, 85)

    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for shrink in (1, 4, 16, 64) if pyramid else (1,):
            file.write(
                tiles(shrink),
                shape=(size // shrink, size // shrink, 3),
                dtype="uint8",
                tile=(TILE_PX, TILE_PX),
                photometric="ycbcr",
                compression="jpeg",
                resolution=(1e4 / SLIDE_MPP / shrink,) * 2,
                resolutionunit="centimeter",
                subfiletype=int(shrink > 1),
                metadata=None,
            )


def time_instanseg(area_mm2):
    """512 px tiles at 0.5 µm/px, float32, channels-last, no overlap, no reading or decoding."""
    import torch
    from instanseg.utils.models.InstanSeg_UNet import InstanSeg_UNet

    keep_freed_memory()  # as the pathcli command does for itself
    net = InstanSeg_UNet(3, [[2, 2, 1]]).eval().to(memory_format=torch.channels_last)
    tile = torch.rand(1, 3, 512, 512).to(memory_format=torch.channels_last)
    with torch.inference_mode():
        net(tile)
        started = time.perf_counter()
        for _ in range(round(area_mm2 / 0.256**2)):
            net(tile)
    return time.perf_counter() - started


def apart(function, *arguments, **options):
    """In a process of its own, so that its memory is not counted as pathcli's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def run(*command):
    """Seconds, peak resident GB and standard output."""
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - started, usage.ru_maxrss * unit / 1e9, output


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--area", type=float, default=16, help="mm² of tissue")
    parser.add_argument(
        "--images", type=Path, help="a folder of 40x fields to build the slide from"
    )
    parser.add_argument("--no-peer", action="store_true", help="time pathcli alone")
    options = parser.parse_args()

    print(
        f"pathcli --help: {statistics.median(run(*PATHCLI, '--help')[0] for _ in range(5)):.2f} s"
    )
    with tempfile.TemporaryDirectory() as folder:
        slide = Path(folder, "slide.tiff")
        apart(write_slide, slide, options.area, options.images)
        seconds, peak_gb, output = run(
            *PATHCLI, "detect", slide, "--out", folder, "--device", "cpu", "--json", "--quiet"
        )
        report = json.loads(output)
        print(
            f"pathcli detect: {seconds:.1f} s, {seconds / options.area:.2f} s/mm², "
            f"{peak_gb:.2f} GB, {report['nuclei']:,} nuclei in {report['tissue_mm2']:.2f} mm²"
        )
        call = "import pathcli, sys; pathcli.detect(sys.argv[1], device='cpu')"
        api_seconds, peak_gb, _ = run(sys.executable, "-c", call, slide)
        print(f"pathcli.detect(): {api_seconds:.1f} s, {peak_gb:.2f} GB")
    if not options.no_peer:
        peer = apart(time_instanseg, options.area)
        print(f"InstanSeg's network: {peer:.1f} s, {peer / options.area:.2f} s/mm²")
        print(f"pathcli detect is {peer / seconds:.1f} times as fast")


if __name__ == "__main__":
    main()
