"""Finding the images of a data set's splits, and the label file of each."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pathcli.errors import InputError, UsageError
from pathcli.formats.delimited import read_delimited
from pathcli.formats.published import RCC_GRADES, load_mat
from pathcli.formats.read import stem_of
from pathcli.formats.source import reading
from pathcli.slides.opening import list_slides

SPLIT_FOLDERS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
LIZARD_SPLITS = {"1": "train", "2": "val", "3": "test"}
UNSPLIT = "all"


class Files(NamedTuple):
    image: Path
    labels: Path


class Layout(NamedTuple):
    """Splits are paired with their labels only when used, so a test split is never touched."""

    images: dict[str, list[Path]]
    label_folders: dict[str, Path]
    mpp: float | None = None  # where the publishers fix it

    def split(self, name: str) -> list[Files]:
        if name not in self.images:
            return []
        images = by_stem((path.stem, path) for path in self.images[name])
        labels = nuclei_files(self.label_folders[name], images)
        return [Files(image, labels[stem]) for stem, image in images.items()]


def find_layout(root: Path) -> Layout:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder")
    folders = _subfolders(root)
    if any(root.glob("brca_ds_*.txt")):
        layout = _brca_m2c(root)
    elif "lizard_labels" in folders:
        layout = _lizard(folders)
    else:
        splits = {
            SPLIT_FOLDERS[name]: path for name, path in folders.items() if name in SPLIT_FOLDERS
        }
        layout = Layout({}, {})
        for name, folder in (splits or {UNSPLIT: root}).items():
            inner = _subfolders(folder)
            if images := list_slides(inner.get("images", folder)):
                layout.images[name], layout.label_folders[name] = (
                    images,
                    inner.get("labels", folder),
                )
        if {"Train", "Valid", "Test"} <= {path.name for path in splits.values()}:
            layout = layout._replace(mpp=_grading_mpp(layout.label_folders.get("train", root)))
    if not layout.images:
        raise InputError(
            f"{root} holds no images; put them in images/ and a CSV or GeoJSON of the same name "
            "in labels/, directly or under train/, val/ and test/"
        )
    return layout


def choose_split(asked: str | None, present: Collection[str], data: object) -> str:
    split = asked or next(name for name in ("test", "val", UNSPLIT, "train") if name in present)
    if split not in present:
        raise UsageError(f"{data} has no split '{split}'; it has {', '.join(present)}")
    return split


def nuclei_files(folder: Path, stems: Iterable[str]) -> dict[str, Path]:
    """The one file of nuclei that a folder holds for each image name."""
    wanted = set(stems)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    found = by_stem((stem, p) for p in sorted(folder.iterdir()) if (stem := stem_of(p)) in wanted)
    if missing := sorted(wanted - set(found)):
        raise InputError(
            f"{folder} has no CSV or GeoJSON for {len(missing)} of {len(wanted)} images, such as "
            f"{missing[0]}; an image without nuclei needs a file with only the header x,y,class"
        )
    return found


def by_stem(paths: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for stem, path in paths:
        if found.setdefault(stem, path) != path:
            raise InputError(f"{found[stem]} and {path} have the same name; keep one of them")
    return found


def _subfolders(folder: Path) -> dict[str, Path]:
    return {path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_dir()}


def _listed(names: Iterable[str], images: Iterable[Path], listing: Path) -> list[Path]:
    known = by_stem((path.stem, path) for path in images)
    try:
        return [known[name] for name in names]
    except KeyError as error:
        raise InputError(f"{listing} lists {error}, but there is no such image") from error


def _brca_m2c(root: Path) -> Layout:
    layout = Layout({}, {}, mpp=0.5)
    for split in ("train", "val", "test"):
        if (listing := root / f"brca_ds_{split}.txt").exists():
            stems = [Path(name).stem for name in listing.read_text(encoding="utf-8-sig").split()]
            layout.images[split] = _listed(stems, list_slides(root / "images"), listing)
            layout.label_folders[split] = root / "labels"
    return layout


def _grading_mpp(labels: Path) -> float | None:
    """The RCC grading archive is at 40x."""
    first = next(labels.glob("*.mat"), None)
    with suppress(OSError, ValueError, KeyError):  # reading the labels will name the fault
        if first and load_mat(first)["type_names"] == RCC_GRADES:
            return 0.25
    return None


def _lizard(folders: dict[str, Path]) -> Layout:
    # Its archives unpack with or without a second folder of the same name.
    images = [
        p
        for name, f in folders.items()
        if name.startswith("lizard_images")
        for p in f.rglob("*.png")
    ]
    info = next(folders["lizard_labels"].rglob("info.csv"), folders["lizard_labels"] / "info.csv")
    with reading(info):
        table = read_delimited(info, ["filename", "split"]).rename(columns=str.lower)
    layout = Layout({}, {}, mpp=0.5)
    for number, split in LIZARD_SPLITS.items():
        if names := table["filename"][table["split"] == number].tolist():
            layout.images[split] = _listed(names, images, info)
            layout.label_folders[split] = info.with_name("Labels")
    return layout
