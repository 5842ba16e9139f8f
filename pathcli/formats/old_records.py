"""The records of releases up to 0.3.0, which hold no hash of a whole file."""

import os
from pathlib import Path
from typing import Any

from pathcli.formats.writers import stem_of_result
from pathcli.runtime.files import END_BYTES, fingerprint

RELEASES = ("0.1.0", "0.2.0", "0.3.0")
FIELD_NAMES = """input output preview status error skipped seconds nuclei counts densities_per_mm2
tissue_mm2 area_source regions mpp mpp_source bounds_offset icc_profile model model_sha256 outliner
outliner_sha256 threshold device version settings_hash input_path input_fingerprint cells label
output_fingerprint reason probabilities nuclei_found size_px note nuclei_models colors"""


def is_old(entry: dict[str, Any]) -> bool:
    return entry["status"] == "failed" or (entry["version"] in RELEASES and "input" in entry)


def is_unchanged(entry: dict[str, Any]) -> bool:
    return set(entry) <= set(FIELD_NAMES.split())


def upgraded(entry: dict[str, Any]) -> dict[str, Any]:
    cells, slide = entry.get("cells", ""), Path(entry["input"])
    stem = stem_of_result(Path(entry.get("output", ""))).replace(".classified", "")
    return {
        "command": "subtype" if "label" in entry else "classify" if cells else "detect",
        "input_path": os.path.realpath(entry["input"]),
        "cells_path": os.path.realpath(cells) if Path(cells).is_file() else cells,
        "in_tables": stem in (slide.stem, slide.name, Path(entry.get("input_path", "")).name),
    } | entry


def vouches_for(entry: dict[str, Any], record: Path, file: Path) -> bool:
    """A fingerprint misses a change in the middle of a large file, so its date must do."""
    status, known = file.stat(), entry.get("output_fingerprint")
    is_older = status.st_mtime <= record.stat().st_mtime
    if known and file.name == Path(entry["output"]).name:
        return fingerprint(file) == known and (is_older or status.st_size <= 2 * END_BYTES)
    return is_older and file.name in (Path(entry.get(k, "")).name for k in ("output", "preview"))
