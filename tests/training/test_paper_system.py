"""The commands of docs/ivit.md, on miniatures of the two public archives."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from drawing import SPACINGS, draw_masks, draw_tissue
from PIL import Image
from scipy.io import savemat

RECIPES = Path(__file__).parents[2] / "recipes"
SIDE = 250


def save(image, masks, names, seed, spacing=26):
    pixels, nuclei = draw_tissue(SIDE, SIDE, seed, spacing)
    for path in (image, masks):
        path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(image)
    instances, classes = draw_masks(nuclei, (SIDE, SIDE))
    savemat(masks, dict(zip(names, (instances, np.array([0, 4, 2])[classes]), strict=True)))


def write_archives():
    for seed, split in enumerate(["Train", "Train", "Valid", "Test"]):
        files = (
            Path("grading", split, kind) for kind in (f"Images/{seed}.png", f"Labels/{seed}.mat")
        )
        save(*files, ("instance_map", "class_map"), seed)
    for number, spacing in enumerate(SPACINGS.values(), start=1):
        for seed, split in enumerate(["train", "train", "valid", "test"]):
            name = f"TCGA-0{number}-000{seed % 3}-01Z-00-DX{seed}.ABC/10_20_2000"
            image = f"dataset/{number}/{name}.png"
            masks = Path(f"prcc/nuclei_prediction/{name}.mat")
            save(Path("prcc", image), masks, ("Instance", "Type"), seed, spacing)
            with Path(f"prcc/{split}set.txt").open("a") as listing:
                print(f"../{image} {number - 1}", file=listing)


def test_from_the_two_archives_to_a_call(cli):
    def command(words, *more):
        return cli(*words.split(), *more)

    write_archives()
    # The paper's width would take an hour here; test_outlines.py builds it.
    Path("narrow.toml").write_text("batch_size = 1\nlearning_rate = 1e-2\nnetwork = { width = 4 }")
    run = command("train micronet grading --recipe narrow.toml --steps 300 --out grader --json")
    assert json.loads(run.out)["classes"] == ["endothelial", "grade 2"]
    scores = json.loads(command("eval grading --model grader --json").out)
    assert scores["split"] == "test" and scores["outlines"]["pq"] > 0.6
    assert scores["gated"]["f_c"]["grade 2"] > 0.7

    image = next(Path("prcc/dataset/2").glob("*DX3*/*.png"))
    assert command("detect --mpp 0.25 --model grader --out a.csv", image).status == 0
    command("classify --mpp 0.25 --model grader --cells a.csv --out b.csv", image)
    typed = pd.read_csv("b.csv")
    assert len(typed) > 40 and (typed["class"] == typed["input_class"]).all()
    assert np.allclose(typed["tumour_probability"], typed["p_grade 2"])
    borrowed = json.loads(command("subtype --mpp 0.25 --model grader --json", image).out)
    assert borrowed["nuclei"] == (typed["class"] == "grade 2").sum()
    assert "not of grader" in borrowed["note"]

    recipe = RECIPES / "ivit-paper.toml"
    run = command("train ivit prcc --nuclei-model grader --steps 3 --out full --recipe", recipe)
    assert run.status == 0 and "2 of the 2 test regions come from training patients" in run.err
    shutil.rmtree("grader")
    call = json.loads(command("subtype --mpp 0.25 --model full --json", image).out)
    assert list(call["probabilities"]) == ["type 1", "type 2"]
    assert (call["nuclei_models"], call["nuclei"]) == (["grader"], borrowed["nuclei"])
    assert json.loads(command("eval prcc --model full --json").out)["by_region"]["n"] == 2
