"""What share of a slide's inflammatory nuclei lie within 20 µm of an epithelial one?

python examples/inflammation_near_epithelium.py sample.tiff
"""

import sys

from scipy.spatial import KDTree

import pathcli

nuclei = pathcli.detect(sys.argv[1])
um = nuclei[["x", "y"]] * nuclei.attrs["mpp"]
distances, _ = KDTree(um[nuclei["class"] == "epithelial"]).query(
    um[nuclei["class"] == "inflammatory"]
)
print(f"{(distances <= 20).sum()} of {len(distances)} inflammatory nuclei are near epithelium")
