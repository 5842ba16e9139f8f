#!/usr/bin/env bash
# Sets up .venv with pathcli and its test tools, then detects the nuclei of a sample slide.
set -euo pipefail
cd "$(dirname "$0")/.."

python3 -m venv .venv
.venv/bin/pip install ".[dev]"
[ -e sample.tiff ] || .venv/bin/pathcli sample sample.tiff
.venv/bin/pathcli detect sample.tiff --out cells.geojson --preview
echo "Now look at cells.preview.png, or open sample.tiff in QuPath and drop cells.geojson on it."
