"""The losses and metrics of masks, beside MindSpore, scipy and scikit-learn."""

import json
import math
import os
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.distance import directed_hausdorff
from sklearn.metrics import accuracy_score, f1_score, jaccard_score
from torch.nn import functional

from tests.data.masks import shapes
from trainer.errors import InputError
from trainer.schema.task.segmentation import SegmentationSpec
from trainer.signature import OWN_MASK, SIZE, TARGET, WEIGHT, DataInfo, MaskStyle, Target
from trainer.tasks import build_task
from trainer.tasks.losses import example_losses
from trainer.tasks.metrics.masks import NAMES

# By class, the mean over `pair(0)` to `pair(2)` of what `mindspore_metrics.py` gave under 2.7.0.
MINDSPORE = {
    "hausdorff": [3.0808802, 5.8433214, 5.4120227],
    "hausdorff_95": [2.1515943, 3.7934226, 5.0361354],
    "surface_distance": [0.4126734, 1.2173619, 1.57422],
    "rms_surface_distance": [0.8815052, 1.658923, 2.1590066],
    "dice": [0.9174194, 0.4636347, 0.4600675],
}


def pair(seed):
    """A predicted mask, with a stray stroke, and the true one."""
    size = 14 + seed % 7 * 3, 30 - seed % 5 * 3
    predicted = shapes(seed + 100, size)
    predicted[seed % size[0], :3] = seed % 3
    return predicted, shapes(seed, size)


def task_for(shape, **options):
    style = MaskStyle("L", [0, 1, 2], background=0)
    target = Target("segmentation", shape=shape, classes="abc", counts=[6, 3, 1], masks=style)
    return build_task(SegmentationSpec.model_validate(options), DataInfo({}, target, WEIGHT))


def logits_of(classes):
    return 30.0 * functional.one_hot(torch.tensor(classes).long(), 3).movedim(-1, -3)


def measured(pairs, weights=None, **options):
    """The metrics of pairs of any sizes. A predicted mask has the model's size."""
    rows = []
    for (predicted, true), weight in zip(pairs, weights or [1] * len(pairs), strict=True):
        task = task_for(predicted.shape, **{"metrics": list(NAMES)} | options)
        packed = torch.tensor([[*zlib.compress(true.tobytes()), 0, 0]], dtype=torch.uint8)
        batch = {OWN_MASK: packed, SIZE: torch.tensor([true.shape]), WEIGHT: torch.tensor([weight])}
        rows.append(task.score(logits_of(predicted)[None], batch))
    return {name: value.tolist() for name, value in task.metrics(torch.cat(rows)).items()}


def test_dice_and_the_distances_are_mindspores():
    found = measured([pair(seed) for seed in range(3)])
    for name, by_class in MINDSPORE.items():
        assert found[f"{name}_per_class"] == pytest.approx(by_class, abs=1e-6)
        assert found[name] == pytest.approx(np.mean(by_class[1:]), abs=1e-6)


def test_beside_mindspore_itself():
    if not (python := os.environ.get("MINDSPORE_PYTHON")):
        pytest.skip("needs MINDSPORE_PYTHON to name a Python that has mindspore installed")
    pairs = [pair(seed) for seed in range(40)]
    script = Path(__file__).with_name("mindspore_metrics.py")
    given = json.dumps([[mask.tolist() for mask in masks] for masks in pairs])
    printed = subprocess.check_output([python, script], input=given, text=True)
    for masks, theirs in zip(pairs, json.loads(printed.splitlines()[-1]), strict=True):
        ours = measured([masks])
        for name in MINDSPORE:
            assert ours[f"{name}_per_class"] == pytest.approx([c[name] for c in theirs], abs=1e-6)


def test_overlaps_are_scikit_learns_on_the_labelled_pixels():
    pairs, weights = [pair(seed) for seed in range(5)], [1.0, 2.0, 0.0, 0.5, 3.0]
    for _, true in pairs:
        true[::4, 1::3] = 255
    found = measured(pairs, weights, background=False)
    kept = [(true[true != 255], predicted[true != 255]) for predicted, true in pairs]
    pooled = [np.concatenate(side) for side in zip(*kept, strict=True)]
    each = np.repeat(weights, [len(true) for true, _ in kept])
    for name, function in {"dice": f1_score, "iou": jaccard_score}.items():
        by_picture = [function(*masks, average="macro") for masks in kept]
        assert found[name] == pytest.approx(np.average(by_picture, weights=weights))
        whole = function(*pooled, average="macro", sample_weight=each)
        assert found[f"{name}_pooled"] == pytest.approx(whole)
    assert found["accuracy"] == pytest.approx(accuracy_score(*pooled, sample_weight=each))


@pytest.mark.parametrize("seed", range(3))
def test_distances_are_in_the_pixels_of_a_picture_of_another_size(seed):
    small, true = shapes(seed, (12, 12)), shapes(seed + 9, (30, 71))
    large = functional.interpolate(logits_of(small)[None], true.shape, mode="bilinear")
    regions = large[0].argmax(dim=0).numpy() == 2, true == 2
    ours, theirs = (np.argwhere(each ^ ndimage.binary_erosion(each)) for each in regions)
    expected = max(directed_hausdorff(ours, theirs)[0], directed_hausdorff(theirs, ours)[0])
    assert measured([(small, true)])["hausdorff_per_class"][2] == pytest.approx(expected)


def test_an_absent_class_does_not_count_and_a_missed_one_costs_the_diagonal():
    whole = shapes(0, (30, 40))
    lacking = whole.clip(max=1)
    found = measured([(lacking, lacking)])
    assert (found["dice"], found["hausdorff"]) == (1, 0) and math.isnan(found["iou_per_class"][2])
    for wrong in ((lacking, whole), (whole, lacking)):
        found = measured([(lacking, lacking), wrong, (whole, whole)])
        assert found["dice_per_class"][2] == 0.5
        assert found["hausdorff_per_class"][2] == found["surface_distance_per_class"][2] == 50 / 2


def test_outputs_that_are_not_finite_have_no_scores():
    task, batch = task_for((4, 4)), {TARGET: torch.zeros(1, 4, 4)}
    rows = task.score(torch.full((1, 3, 4, 4), torch.nan), batch)
    assert task.metrics(rows) == {"dice": None, "iou": None}


def losses(logits, true, **options):
    task = task_for(true.shape[1:], **options)
    return example_losses(task, logits, {TARGET: torch.tensor(true)})[:2]


def test_the_losses_leave_out_pixels_with_no_label():
    true = np.stack([shapes(0), shapes(1).clip(max=1), shapes(2)])
    true[0, :5], true[2] = 255, 255
    logits = torch.randn(3, 3, 20, 24, generator=torch.Generator().manual_seed(0))
    entropies, dices = [], []
    for own, mask in zip(logits[:2], torch.tensor(true[:2]).long(), strict=True):
        entropies.append(functional.cross_entropy(own[None], mask[None], ignore_index=255))
        shares, mask = own.softmax(dim=0)[:, mask != 255], mask[mask != 255]
        dice = [
            2 * shares[c, mask == c].sum() / (shares[c] + (mask == c)).sum() for c in mask.unique()
        ]
        dices.append(1 - sum(dice) / len(dice))
    entropies, dices = (torch.tensor([*each, 0.0]) for each in (entropies, dices))
    for loss, expected in {
        "cross_entropy": entropies,
        "dice": dices,
        "auto": entropies + dices,
    }.items():
        sums, counts = losses(logits, true, loss=loss)
        torch.testing.assert_close(sums, expected)
        assert counts.tolist() == [1, 1, 0]
    sums, counts = losses(logits, true, loss={"target": "torch.nn.CrossEntropyLoss"})
    assert counts.tolist() == [15 * 24, 20 * 24, 0]
    torch.testing.assert_close(sums / counts.clamp(min=1), entropies)


def test_a_faultless_mask_has_no_dice_loss_and_class_weights_count():
    true = shapes(0)[None]
    assert losses(logits_of(true), true, loss="dice")[0].item() == pytest.approx(0, abs=1e-6)
    missed = logits_of(true.clip(max=1))
    for loss in ("dice", "cross_entropy", "focal"):
        plain, heavy = (
            losses(missed, true, loss=loss, class_weights=w)[0] for w in (None, {"c": 9})
        )
        assert heavy > 1.5 * plain


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"background": "d"}, "task.background"),
        ({"loss": "mse"}, "task.loss"),
        ({"threshold": 0.3}, "task.threshold"),
        ({"metrics": ["auc"]}, "task.metrics"),
        ({"metrics": [{"target": "sklearn.metrics.f1_score"}]}, "task.metrics.0"),
    ],
)
def test_keys_that_cannot_apply_are_refused(options, key):
    with pytest.raises(InputError) as caught:
        task_for((4, 4), **options)
    assert [problem.subject for problem in caught.value.problems] == [key]
