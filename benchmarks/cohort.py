"""Does `detect` keep its pace and its memory on large slides, and with millions of nuclei?

python benchmarks/cohort.py area --images data/monuseg/val/images
python benchmarks/cohort.py canvas --images data/monuseg/val/images
python benchmarks/cohort.py nuclei
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

from speed import PATHCLI, SLIDE_MPP, apart, run, write_slide

CANVAS_PX = 100_000
NUCLEI = 2_000_000


def detect(slide, *more):
    seconds, peak_gb, output = run(*PATHCLI, "detect", slide, "--json", "--quiet", *more)
    report = json.loads(output)
    print(
        f"{slide}: {seconds:.1f} s, {peak_gb:.2f} GB, "
        f"{report['nuclei']:,} nuclei in {report['tissue_mm2']:.1f} mm²"
    )


def area(images):
    for area_mm2 in (16, 160):
        apart(write_slide, f"{area_mm2}.tiff", area_mm2, images)
        detect(f"{area_mm2}.tiff")


def canvas(images):
    slides = {"alone.tiff": {}, "canvas.tiff": {"canvas_px": CANVAS_PX}}
    slides["no-pyramid.tiff"] = {"canvas_px": CANVAS_PX, "pyramid": False}
    for name, options in slides.items():
        apart(write_slide, name, 4, images, **options)
        detect(name)


def write_nuclei(path):
    """Seconds to write them, as `detect` does: a table for every few tiles."""
    import numpy as np

    from pathcli.formats.content import Detections
    from pathcli.formats.writers import write_result
    from pathcli.nuclei.table import make_table

    rng, palette = np.random.default_rng(0), dict.fromkeys(("a", "b", "c"), (0, 0, 0))
    side = NUCLEI**0.5 * 10 / SLIDE_MPP  # 10,000 to the mm²
    points = rng.uniform(5, side, (NUCLEI, 2))
    points += np.random.default_rng(len(str(path))).uniform(-4, 4, points.shape)
    table = make_table(points, rng.random(NUCLEI), rng.dirichlet([1] * 3, NUCLEI), list(palette))
    started = time.perf_counter()
    tables = (table[start : start + 10_000] for start in range(0, NUCLEI, 10_000))
    Path(path).parent.mkdir(exist_ok=True)
    write_result(Path(path), Detections({}, tables, palette))
    return time.perf_counter() - started


def nuclei(images):
    Path("set").mkdir()
    apart(write_slide, "set/slide.tiff", 0.1, None, canvas_px=60_000)
    apart(write_nuclei, "set/slide.csv")
    read = "import sys; from pathcli.formats.cells import read_cells; read_cells(sys.argv[1], None)"
    for format in ("geojson", "geojson.gz", "csv", "parquet"):
        path = Path(format, f"slide.{format}")
        writing = apart(write_nuclei, path)
        reading, read_gb, _ = run(sys.executable, "-c", read, path)
        scoring, score_gb, output = run(*PATHCLI, "eval", "set", "--predictions", format, "--json")
        print(
            f"{format}: written in {writing:.1f} s; read in {reading:.1f} s, {read_gb:.2f} GB; "
            f"{json.loads(output)['gated']['tp']:,} paired in {scoring:.1f} s, {score_gb:.2f} GB"
        )


def main():
    parts = {part.__name__: part for part in (area, canvas, nuclei)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--images", type=Path, help="a folder of 40x fields to build slides from")
    options = parser.parse_args()
    images = options.images and options.images.resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        parts[options.part](images)


if __name__ == "__main__":
    main()
