"""Folders that are parts of the data, or masks, never become its classes."""

import numpy as np
import pytest

from tests.data.pictures import classes, prepared, save
from trainer.data import read_examples
from trainer.data.saved import FileRules
from trainer.errors import InputError
from trainer.schema.data import ImagesSpec


def lay_out(folder, parts):
    """The first part gets 5 pictures a class, the second 4, and so on."""
    for at, part in enumerate(parts.split()):
        classes(folder / part, each=5 - at, seed=at)
    return folder


def sizes(dataset):
    return [len(split or ()) for split in (dataset.train, dataset.valid, dataset.test)]


def refusal(path, **options):
    with pytest.raises(InputError) as caught:
        prepared(path, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ("seg_train seg_test", [8, 2, 8]),
        ("training_set test_set", [8, 2, 8]),
        ("TrainData TestData", [8, 2, 8]),
        ("trainset valset testset", [10, 8, 6]),
        ("train2017 val2017", [10, 8, 0]),
        ("train eval", [10, 8, 0]),
        ("train val holdout", [10, 8, 6]),
        ("train_cropped test", [8, 2, 8]),
        ("train val train_old", [10, 8, 0]),
        ("seg_train/seg_train seg_test/seg_test", [8, 2, 8]),
        ("train/images val/images", [10, 8, 0]),
        ("archive/train archive/val", [10, 8, 0]),
        ("photos", [8, 2, 0]),
    ],
)
def test_parts_are_found_by_the_words_of_their_names(tmp_path, parts, expected):
    dataset = prepared(lay_out(tmp_path, parts))
    assert (dataset.preprocessing.classes, sizes(dataset)) == (["dark", "light"], expected)
    scored = read_examples(ImagesSpec(), tmp_path, "input", dataset.preprocessing, [])
    assert parts == "photos" or len(scored) == (expected[2] or expected[1])


def test_parts_may_lie_within_the_classes(tmp_path):
    for name in ("dark", "light"):
        classes(tmp_path / name, ["train"], each=5, seed=len(name))
        classes(tmp_path / name, ["test"], each=2)
    dataset = prepared(tmp_path)
    assert (dataset.preprocessing.classes, sizes(dataset)) == (["dark", "light"], [8, 2, 4])


def test_a_wrapped_part_without_labels_is_left_out(tmp_path):
    classes(lay_out(tmp_path, "train/train") / "test", ["test"])
    assert sizes(prepared(tmp_path)) == [8, 2, 0]


@pytest.mark.parametrize("parts", ["fold1 fold2", "apprentissage essai", "train extra"])
def test_folders_that_hold_the_same_folders_have_two_readings(tmp_path, parts):
    assert "data.layout=classes" in refusal(lay_out(tmp_path, parts))
    assert prepared(tmp_path, layout="classes").preprocessing.classes == sorted(parts.split())


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        ("train_images test_images", "no class folders"),
        ("train test1", "no class folders"),
        ("trainA trainB testA testB", "stand for the same part"),
        ("val/dark val/light test/dark test/light", "held-out examples only"),
    ],
)
def test_parts_that_cannot_be_trained_on_are_refused(tmp_path, names, reason):
    assert reason in refusal(classes(tmp_path, names.split()))


@pytest.mark.parametrize(
    "names", ["bullet_train test_tube", "mask no_mask", "with_mask without_mask", "mask nomask"]
)
def test_classes_may_be_named_with_such_words(tmp_path, names):
    assert prepared(classes(tmp_path, names.split())).preprocessing.classes == names.split()


def test_a_run_of_format_1_keeps_its_classes(tmp_path):
    fitted = prepared(lay_out(tmp_path, "seg_train seg_test"), layout="classes").preprocessing
    again = prepared(
        tmp_path,
        fitted=fitted.model_copy(update={"file_rules": FileRules(infer_picture_layout=False)}),
    )
    assert again.preprocessing.classes == ["seg_test", "seg_train"]


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("images/{n}.jpg", "masks/{n}.png"),
        ("JPEGImages/{n}.jpg", "SegmentationClass/{n}.png"),
        ("images/{n}_training.png", "ground_truth/{n}_manual.png"),
        ("scans/{n}.png", "gt/{n}_gt.png"),
        ("cells/{n}.png", "outlines/{n}.png"),
        ("train/images/{n}.png", "train/labels/{n}.png"),
        ("images/train/{n}.png", "annotations/train/{n}.png"),
        ("train_images/{n}.png", "train_masks/{n}.png"),
        ("case{n}/images/a.png", "case{n}/masks/b.png"),
        ("class{odd}/{n}.png", "class{odd}/{n}_mask.png"),
    ],
)
def test_masks_are_not_taken_for_a_class(tmp_path, picture, mask):
    for n, pixels in enumerate(
        np.random.default_rng(0).integers(256, size=(6, 12, 12), dtype="u1")
    ):
        save(tmp_path / picture.format(n=n, odd=n % 2), pixels)
        save(tmp_path / mask.format(n=n, odd=n % 2), pixels // 128)
    assert prepared(tmp_path).label_kind == "segmentation"
    assert "set task=segmentation" in refusal(tmp_path, task="classification")


def test_masks_in_a_table_are_not_taken_for_classes(tmp_path):
    classes(tmp_path)
    rows = [f"dark/{n % 5}.png,light/{n % 5}.png" for n in range(20)]
    (tmp_path / "pairs.csv").write_text("\n".join(["photo,outline", *rows]))
    assert "task=segmentation" in refusal(
        tmp_path / "pairs.csv", task="classification", label="outline"
    )
