"""Check the CUDA path against the CPU, then time the whole `pathcli detect` process on it.

python benchmarks/gpu.py [--images FOLDER_OF_40X_FIELDS]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
from same_tissue import unpaired
from speed import PATHCLI, SLIDE_MPP, apart, run, write_slide


def detect(slide, device, out):
    flags = "--device", device, "--out", slide.with_name(out), "--json", "--quiet"
    seconds, peak_gb, output = run(*PATHCLI, "detect", slide, *flags)
    return seconds, peak_gb, json.loads(output)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--area", type=float, default=200, help="mm² of tissue to time")
    parser.add_argument("--images", type=Path, help="a folder of 40x fields to build slides from")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.tiff"), Path(folder, "large.tiff")
        apart(write_slide, small, min(4, options.area), options.images)
        reports = [detect(small, d, f"{n}.csv")[2] for n, d in enumerate((options.device, "cpu"))]
        points = (pd.read_csv(own["output"])[["x", "y"]].to_numpy() * SLIDE_MPP for own in reports)
        same = 1 - unpaired(*points).mean()
        print(f"{same:.2%} of the nuclei are the same on {reports[0]['device']} as on the CPU")
        apart(write_slide, large, options.area, options.images)
        seconds, peak_gb, report = detect(large, options.device, "large.geojson")
        print(
            f"{report['tissue_mm2']:.0f} mm² in {seconds:.1f} s, {peak_gb:.1f} GB of host memory: "
            f"{report['tissue_mm2'] / seconds:.2f} mm²/s, {report['nuclei']:,} nuclei"
        )
    if same < 0.99:
        sys.exit("the devices disagree")


if __name__ == "__main__":
    main()
