from dataclasses import replace

import pytest
import torch
from drawing import draw_tissue

from pathcli.inference.predictor import Wanted
from pathcli.nets.pgt import consistency, int8
from pathcli.nets.pgt.backbone import PromptedSwin, WindowAttention
from pathcli.nets.pgt.config import SIZES, PGTConfig
from pathcli.nets.pgt.grouping import GroupingBlock
from pathcli.nets.pgt.loss import Truth, match, pgt_losses
from pathcli.nets.pgt.model import PGT, Prediction
from pathcli.nets.pgt.proposals import find_peaks
from pathcli.slides.sample import sample_field
from pathcli.training.pruning import pruned

TINY = PGTConfig(embed_width=32, depths=(2, 2), width=32, ffn_width=32, detail_width=16)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def truth(count, allowed=(True, False, False), tumour=1.0):
    return Truth(
        torch.rand(count, 2) * 96,
        torch.tensor(allowed).repeat(count, 1),
        torch.full((count,), tumour),
        torch.ones(count),
        torch.zeros(count, dtype=torch.int32),
    )


def losses(net, truths):
    images = torch.randint(255, (len(truths), 96, 96, 3), dtype=torch.uint8)
    return pgt_losses(net, images, torch.zeros(len(truths), 192, 192), truths, torch.ones(3), 0.5)


def test_the_papers_size_has_its_parameters():
    with torch.device("meta"):
        net = PGT(SIZES["paper"], 3)
    assert parameters(net) == pytest.approx(102.2e6, rel=0.01)
    assert parameters(net) - parameters(net.backbone) == pytest.approx(15.38e6, rel=0.01)


def test_without_prompts_the_backbone_is_timms_swin():
    from timm.models.swin_transformer import SwinTransformer

    theirs = SwinTransformer(
        96, embed_dim=32, depths=(2, 2), num_heads=(1, 2), window_size=6
    ).eval()
    for name, parameter in theirs.named_parameters():
        if "bias_table" in name:
            parameter.data.normal_()
    ours = PromptedSwin(TINY)
    ours.load_timm(theirs.state_dict())
    images = torch.randn(2, 96, 96, 3)
    expected = theirs.layers(theirs.patch_embed(images.permute(0, 3, 1, 2)))
    torch.testing.assert_close(ours(images, torch.zeros(0, 32))[-1], expected, atol=1e-4, rtol=0)


def test_prompts_join_every_window_and_are_averaged():
    attention = WindowAttention(32, heads=1, window=2, shift=0)
    image, prompts = torch.randn(1, 2, 4, 32), torch.randn(1, 3, 32)

    def attend(part):
        return attention(torch.cat([part.flatten(1, 2), prompts], dim=1), *part.shape[1:3])

    whole, left, right = attend(image), attend(image[:, :, :2]), attend(image[:, :, 2:])
    torch.testing.assert_close(whole[:, [0, 1, 4, 5]], left[:, :4])
    torch.testing.assert_close(whole[:, 8:], (left[:, 4:] + right[:, 4:]) / 2)


def test_a_result_does_not_depend_on_its_batch(model):
    pixels = [draw_tissue(96, 192, seed, spacing)[0] for seed, spacing in enumerate((40, 14))]
    images = torch.stack(
        [*map(torch.tensor, pixels), torch.full((192, 96, 3), 255, dtype=torch.uint8)]
    )
    with torch.inference_mode():
        together = model.net(images)
        assert len(set(together.valid.sum(dim=1).tolist())) == 3
        for index, image in enumerate(images):
            alone = model.net(image[None])
            for one, many in zip(alone, together, strict=True):
                torch.testing.assert_close(
                    one[alone.valid], many[index][together.valid[index]], atol=1e-3, rtol=0
                )


def test_given_points_are_typed_like_found_ones(model):
    image = torch.tensor(draw_tissue(192, 192)[0])[None]
    with torch.inference_mode():
        found = model.net(image)
        sure = found.nucleus_logits[0] > 0
        given = model.net(image, [found.points[0, sure]])
    same = given.class_logits[0].argmax(dim=1) == found.class_logits[0, sure].argmax(dim=1)
    assert same.float().mean() > 0.8
    assert given.tumour_logits.shape == (1, sure.sum())


def test_peaks_have_no_cap_and_a_plateau_gives_one():
    logits = torch.full((2, 200, 200), -9.0)
    logits[0, ::2, ::2] = 1
    logits[1, 5:7, 8:10] = 1
    crowded, plateau = find_peaks(logits, 2)
    assert len(crowded) == 10_000
    assert plateau.tolist() == [[17, 11]]


def test_padding_does_not_reach_the_groups():
    block = GroupingBlock(TINY, 4).eval()
    centres, items = torch.randn(1, 4, 32), torch.randn(1, 9, 32)
    valid = torch.arange(9)[None] < 5
    torch.testing.assert_close(
        block(centres, items, valid), block(centres, items[:, :5], valid[:, :5])
    )


def test_matching_is_one_to_one_within_the_gate():
    points = torch.tensor([[[10.0, 10], [11, 10], [50, 50]]])
    scores = torch.tensor([[-3.0, 3, 3]])
    prediction = Prediction(torch.ones(1, 3, dtype=torch.bool), points, scores, None, None, None)
    pairs = match(prediction, torch.tensor([[[70.0, 50], [10, 10]]]), [2], gate_px=7)
    assert pairs.T.tolist() == [[0, 1, 1]]


@pytest.mark.parametrize("half", [False, True])
def test_every_parameter_learns(half):
    net = PGT(TINY, 3)
    with torch.autocast("cpu", enabled=half):
        total = sum(losses(net, [truth(9), truth(0)]).values())
    total.backward()
    assert [
        name for name, p in net.named_parameters() if p.grad is None or not p.grad.isfinite().all()
    ] == []


def test_pretuning_uses_neither_prompts_nor_grouping():
    net = PGT(TINY, 3)
    net.prompted = False
    sum(losses(net, [truth(9)]).values()).backward()
    assert all(p.grad is None for p in (net.prompts, *net.classifiers.parameters()))


def test_unknown_labels_cost_nothing_and_either_or_costs_less():
    net = PGT(TINY, 3)
    terms = []
    for allowed in ((True, False, False), (True, True, False), (True, True, True)):
        torch.manual_seed(1)
        terms.append(losses(net, [truth(9, allowed, tumour=torch.nan)]))
    one, either, unknown = (term["class"].item() for term in terms)
    assert one > either > unknown == pytest.approx(0, abs=1e-5)
    assert terms[0]["tumour"] == 0


def test_a_batch_without_nuclei_has_a_finite_loss():
    assert sum(losses(PGT(TINY, 3), [truth(0)]).values()).isfinite()


@pytest.mark.parametrize("arithmetic", ["int8", "float16"])
def test_faster_arithmetic_gives_nearly_the_same_scores(model, arithmetic):
    image = sample_field()[None, :288, :288].copy()
    (exact,) = model.predict(image, None, Wanted())
    given = [exact.points[exact.scores > 0.2]]
    (exact,) = model.predict(image, given, Wanted())
    with torch.autocast("cpu", torch.float16, enabled=arithmetic == "float16"):
        (rough,) = (model.optimised if arithmetic == "int8" else model).predict(
            image, given, Wanted()
        )
    errors = abs(rough.scores - exact.scores)
    assert len(errors) > 100 and errors.mean() < 0.01
    assert errors.any() or not int8.is_available()


def test_pruning_drops_what_does_least_and_makes_up_for_it():
    net, thin = PGT(TINY, 3).eval(), replace(TINY, mlp_ratio=2, backbone_heads=(1, 1))
    for block in (block for stage in net.backbone.layers for block in stage.blocks):
        for tensor in block.mlp.fc1.parameters():  # half of the units repeat the others
            tensor.data[1::2] = tensor.data[::2]
        block.attn.proj.weight.data[:, :-32] = 0
    images = torch.randint(255, (4, 96, 96, 3), dtype=torch.uint8)
    expected = net.encode(images).centre_logits
    smaller = pruned(net, thin, [images])
    assert parameters(smaller.backbone) < 0.7 * parameters(net.backbone)
    torch.testing.assert_close(smaller.encode(images).centre_logits, expected, atol=0.02, rtol=0)


def test_the_shift_loss_compares_the_same_places(model, monkeypatch):
    images = torch.tensor(draw_tissue(192, 192)[0])[None]

    def loss(seen):
        features = model.net.encode(seen)
        found = model.net.decode(features, model.net.propose(features))[-1]
        return consistency.consistency_loss(
            consistency.Teacher(model.net, images), features, found, found.valid, 0.5
        )

    assert 0 < 20 * loss(images) < loss(images.roll(8, 1))
    monkeypatch.setattr(consistency, "FARTHEST_PX", 0)
    assert loss(images).item() == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("switch", ["prompted_backbone", "grouping"])
def test_the_switches_of_table_2(switch):
    net = PGT(replace(TINY, **{switch: False}), 3).eval()
    images = torch.randint(255, (1, 96, 96, 3), dtype=torch.uint8)
    points, before = [torch.rand(5, 2) * 96], net.encode(images)
    classes = net.decode(before, points)[-1].class_logits
    net.prompts.data.normal_()
    assert torch.equal(net.encode(images).detail, before.detail) == (switch != "grouping")
    assert torch.equal(net.decode(before, points)[-1].class_logits, classes) == (
        switch == "grouping"
    )
