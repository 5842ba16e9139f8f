"""Finding the images of a set of regions, and the label, patient and split of each."""

import math
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pathcli.datasets.layouts import SPLIT_FOLDERS, UNSPLIT, find_layout
from pathcli.datasets.source import Source
from pathcli.errors import InputError
from pathcli.formats.delimited import is_filled, numbers, read_delimited
from pathcli.formats.read import stem_of
from pathcli.formats.source import reading
from pathcli.slides.opening import list_slides

TCGA_PATIENT = re.compile(r"TCGA-\w\w-\w{4}")
SPLIT_LISTS = {"trainset.txt": "train", "validset.txt": "val", "testset.txt": "test"}
LIKE_COLUMNS = {"patient": "patient|case|subject", "split": "split|partition|^(sub)?set$"}
ARCHIVE_MPP = 0.25


class Region(NamedTuple):
    image: Path
    label: str
    patient: str  # blank where the set does not say
    split: str = UNSPLIT
    mpp: float | None = None
    masks: Path | None = None


def has_regions(root: Path) -> bool:
    """Whether a set's labels belong to whole images, and not to nuclei."""
    with suppress(OSError, ValueError):
        read_delimited(root if root.is_file() else root / "labels.csv", ["image", "label"])
        return True
    with suppress(InputError):
        if any(stem_of(p) for f in find_layout(root).label_folders.values() for p in f.glob("*")):
            return False
    with suppress(InputError):
        labels = {region.label.lower() for region in find_regions(Source(path=str(root)), [])}
        return bool(labels) and "images" not in labels
    return False


def find_regions(source: Source, notes: list[str]) -> list[Region]:
    """What the user should know about the set is added to `notes`."""
    root = Path(source.path)
    if not root.exists():
        raise InputError(f"{root} does not exist")
    if root.is_file() or (root / "labels.csv").is_file():
        regions = _listed(root if root.is_file() else root / "labels.csv")
    else:
        regions = _prcc_archive(root, notes) or _class_folders(root)
    if not regions:
        raise InputError(
            f"{root} holds no regions; give a folder of images for each class, a labels.csv with "
            "the columns image and label, or the pRCC archive"
        )
    patients = [region.patient or _tcga_patient(region.image) for region in regions]
    if unknown := patients.count(""):
        notes.append(
            f"{unknown} images name no patient and count as one each; if some share a patient, "
            "held-out scores are too high"
        )
    new_names = {old.casefold(): new for old, new in source.rename.items()}
    return [
        region._replace(
            label=label, patient=patient or str(region.image), mpp=source.mpp or region.mpp
        )
        for region, patient in zip(regions, patients, strict=True)
        if (label := new_names.get(region.label.casefold(), region.label))
    ]


def shared_patients(regions: list[Region]) -> list[str]:
    """A note for each held-out split that shares patients with the training split."""
    trained = {region.patient for region in regions if region.split == "train"}
    notes = []
    for split in ("val", "test"):
        seen = [region.patient in trained for region in regions if region.split == split]
        if any(seen):
            notes.append(
                f"{sum(seen)} of the {len(seen)} {split} regions come from training patients, so "
                "scores on them are too high; `pathcli eval --folds` keeps patients apart"
            )
    return notes


def _tcga_patient(image: Path) -> str:
    found = TCGA_PATIENT.search(image.name) or TCGA_PATIENT.search(image.parent.name)
    return found[0] if found else ""


def _listed(path: Path) -> list[Region]:
    with reading(path):
        table = read_delimited(path, ["image", "label"]).rename(columns=str.lower)
        for name, hint in LIKE_COLUMNS.items():  # ignored, such a column would leak into training
            if name not in table and (like := table.filter(regex=hint).columns).size:
                raise ValueError(f"no column is named {name}; if '{like[0]}' holds it, rename that")
        table = table.reindex(columns=["image", "label", "patient", "split", "mpp"], fill_value="")
        table["mpp"] = numbers(table["mpp"][table["mpp"] != ""])
        splits = SPLIT_FOLDERS if is_filled(table["split"]) else {"": UNSPLIT}
        regions: dict[Path, Region] = {}
        for line, name, label, patient, split, mpp in table.itertuples():
            image = path.parent / name.replace("\\", "/")
            if not image.is_file() and (path.parent / "images" / name).is_file():
                image = path.parent / "images" / name
            if not image.is_file():
                raise ValueError(f"line {line}: there is no image '{name}' beside it")
            if not label or image in regions:
                raise ValueError(f"line {line}: {name} needs exactly one label")
            if split.lower() not in splits:
                raise ValueError(f"line {line}: the split is train, val or test, not '{split}'")
            size = None if math.isnan(mpp) else mpp
            regions[image] = Region(image, label, patient, splits[split.lower()], size)
    return list(regions.values())


def _prcc_archive(root: Path, notes: list[str]) -> list[Region]:
    """`{1,2}/SLIDE/X_Y_2000.png`, in the folder or a little below it."""
    images = [
        path
        for depth in ("", "*/", "*/*/")
        for path in sorted(root.glob(f"{depth}[12]/*/[!.]*_*_2000.png"))
    ]
    nearby = [path for depth in ("", "*/", "*/*/") for path in sorted(root.glob(f"{depth}*"))]
    mask_folder = next((path for path in nearby if path.name == "nuclei_prediction"), None)
    splits = {
        PurePosixPath(line.rsplit(maxsplit=1)[0]).parts[-2:]: SPLIT_LISTS[path.name]
        for path in nearby
        if images and path.name in SPLIT_LISTS
        for line in path.read_text(encoding="utf-8-sig").splitlines()
        if line.strip()
    }
    regions = []
    for image in images:
        masks = mask_folder and mask_folder / image.parent.name / f"{image.stem}.mat"
        above = [name.lower() for name in image.relative_to(root).parts[:-3]]
        by_folder = next(filter(None, map(SPLIT_FOLDERS.get, above)), UNSPLIT)
        if split := splits.get(image.parts[-2:]) if splits else by_folder:
            label, found = f"type {image.parts[-3]}", masks if masks and masks.is_file() else None
            regions.append(Region(image, label, image.parent.name[:12], split, ARCHIVE_MPP, found))
    if splits and not len(regions) == len(images) == len(splits):
        notes.append(
            f"the split lists name {len(splits)} regions and the archive holds {len(images)}; "
            f"the {len(regions)} that are in both are used"
        )
    return regions


def _class_folders(root: Path) -> list[Region]:
    """`[SPLIT/]CLASS/[PATIENT/]IMAGE`"""
    splits = {path: SPLIT_FOLDERS.get(path.name.lower(), "") for path in _folders(root)}
    return [
        Region(
            image, folder.name, "" if place == folder else _tcga_patient(place) or place.name, split
        )
        for top, split in ({p: s for p, s in splits.items() if s} or {root: UNSPLIT}).items()
        for folder in _folders(top)
        for place in (folder, *_folders(folder))
        for image in list_slides(place)
    ]


def _folders(parent: Path) -> list[Path]:
    return sorted(p for p in parent.iterdir() if p.is_dir() and not p.name.startswith((".", "__")))
