"""The choices around a GPU, with torch's own answers faked."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from drawing import draw_tissue
from slide_files import tiff

import pathcli
from pathcli.inference import devices, tiling


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs GPUs that fail")
def test_gpus_that_torch_cannot_run_give_way_to_the_cpu_saying_why(cli, slide, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    run = cli("detect", slide, tiff("b.tif", draw_tissue(64, 64)[0]), "--json", "--quiet")
    assert [json.loads(line)["device"] for line in run.out.splitlines()] == ["cpu", "cpu"]
    assert run.err.count("torch cannot run on the GPU (") == 1
    assert cli("detect", slide, "--device", "cuda").status == 2


def test_streams_are_kept_from_slide_to_slide(monkeypatch):
    used = set()
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: object())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 0))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", lambda own: contextlib.nullcontext(used.add(own)))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())

    def batch(_):
        with devices.running_on(torch.device("cuda:99")):
            pass

    for _slide in range(5):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(batch, range(4)))
    assert len(used) == devices.GPU_STREAMS


def test_a_crowd_of_given_points_is_typed_in_bounded_passes(slide, model, monkeypatch):
    cells = draw_tissue(150, 120)[1][["x", "y"]][:20]
    whole, sizes, predict = pathcli.classify(slide, cells, model=model), [], type(model).predict

    def counting(self, images, given, wanted):
        sizes.extend(map(len, given))
        return predict(self, images, given, wanted)

    monkeypatch.setattr(tiling, "MOST_GIVEN", 8)
    monkeypatch.setattr(type(model), "predict", counting)
    parts = pathcli.classify(slide, cells, model=model)
    assert sorted(sizes) == [4, 8, 8] and parts[["x", "y"]].equals(cells)
    assert parts["p_epithelial"].to_numpy() == pytest.approx(whole["p_epithelial"], abs=0.15)
