"""However masks are named and stored, they give the same classes, or a refusal that says why."""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageFilter

from tests.data.masks import picture_of, shapes, write_pairs
from tests.data.pictures import classes, prepared, save
from trainer.data import open_rows, prepare, read_examples
from trainer.data.formats.pictures.framing import Framing
from trainer.data.formats.pictures.mask_names import Sides, pair_up
from trainer.data.formats.pictures.mask_pairs import holds_masks
from trainer.errors import InputError
from trainer.inference.prediction_masks import mask_array, mask_names
from trainer.schema.data import ImagesSpec
from trainer.signature import INPUTS, OWN_MASK, SIZE, TARGET
from trainer.tasks.segmentation.drawing import mask_url

COLOURS = np.array([[0, 0, 0], [0, 128, 0], [255, 0, 0]], np.uint8)
GREYS = np.array([0, 128, 255], np.uint8)


def refusal(path, **options):
    with pytest.raises(InputError) as caught:
        prepared(path, **options)
    return str(caught.value)


def own_masks(source):
    taken = source.take(slice(None))
    packed = (zlib.decompressobj().decompress(row.tobytes()) for row in taken[OWN_MASK])
    return [np.frombuffer(p, "u1").reshape(s) for p, s in zip(packed, taken[SIZE], strict=True)]


def read_back(path, **options):
    """The dataset, and the classes of all its masks at their pictures' sizes."""
    dataset = prepared(path, valid=str(path), **options)
    return dataset, own_masks(dataset.valid)


def assert_equal(found, expected):
    assert [mask.tolist() for mask in found] == [mask.tolist() for mask in expected]


def with_palette(mask, colours=COLOURS):
    picture = Image.fromarray(mask)
    picture.putpalette(colours.ravel().tolist())
    return picture


@pytest.mark.parametrize(
    ("picture", "mask", "options"),
    [
        ("images/{n}.jpg", "masks/{n}.png", {}),
        ("Images/a{n}.JPG", "Masks/A{n}_mask.tif", {}),
        ("images/{n}.jpg", "masks/{n}.jpg.png", {}),
        ("all/all/images/img_{n}.png", "all/all/labels/mask{n}.gif", {}),
        ("images/img_{n}.png", "masks/mask_{n:03}.png", {}),
        ("JPEGImages/{n}.jpg", "SegmentationClass/{n}.png", {}),
        ("images/{n}_training.png", "ground_truth/{n}_manual1.png", {}),
        ("cells/{n}.png", "outlines/{n}.png", {}),
        ("case{n}/images/a.png", "case{n}/masks/b.png", {}),
        ("class{odd}/{n}.png", "class{odd}/{n}_mask.png", {}),
        ("{n}_sat.png", "{n}_mask.png", {"task": "segmentation"}),
        ("leftImg8bit/c/c_{n}_leftImg8bit.png", "gtFine/c/c_{n}_gtFine_labelIds.png", {}),
        ("{n}.png", "masks/{n}.png", {"task": "segmentation"}),
        ("{n}_a.png", "{n}_b.png", {"label": "_b"}),
    ],
)
def test_each_picture_gets_its_own_mask(tmp_path, picture, mask, options):
    truths = [shapes(n) for n in range(6)]
    for n, truth in enumerate(truths):
        save(tmp_path / picture.format(n=n, odd=n // 3), picture_of(truth, n))
        save(tmp_path / mask.format(n=n, odd=n // 3), truth)
    dataset, found = read_back(tmp_path, **options)
    assert_equal(found, truths)
    assert "the pictures have masks" in dataset.task_reason


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("{part}/images", "{part}/labels"),
        ("images/{part}", "annotations/{part}"),
        ("{part}_images", "{part}_masks"),
        ("{part}", "{part}_labels"),
    ],
)
def test_parts_with_equal_names_stay_apart(tmp_path, picture, mask):
    truths = {
        part: [shapes(10 * at + n) for n in range(3)]
        for at, part in enumerate(("train", "val", "test"))
    }
    for part, own in truths.items():
        for n, truth in enumerate(own):
            save(tmp_path / picture.format(part=part) / f"{n}.png", picture_of(truth, n))
            if part != "test":
                save(tmp_path / mask.format(part=part) / f"{n}.png", truth)
    dataset = prepared(tmp_path)
    assert_equal(dataset.train.arrays[TARGET], truths["train"])
    assert_equal(own_masks(dataset.valid), truths["val"])
    assert dataset.test is None and "left out 3 pictures with no mask" in dataset.notices[0]


@pytest.mark.parametrize(
    ("pictures", "masks", "pairs"),
    [
        ("1 2 10", "01 02 10", "1:01 2:02 10:10"),
        ("1 2 3", "01 03", "1:01 3:03"),
        ("7 07 8", "7 07 08", "7:7 07:07"),
        ("0 1 2", "01 02 03", ""),
    ],
)
def test_leading_zeros_do_not_count_where_both_sides_count_alike(tmp_path, pictures, masks, pairs):
    pictures = [("images", name + ".png") for name in pictures.split()]
    masks = [("masks", name + ".png") for name in masks.split()]
    found = pair_up(tmp_path, Sides(pictures, masks))
    assert " ".join(f"{p[1]}:{m[1]}" for p, m in found).replace(".png", "") == pairs


def test_several_masks_for_a_picture_need_a_choice(tmp_path):
    truths = write_pairs(tmp_path, 4)
    for n, truth in enumerate(truths):
        save(tmp_path / "object_masks" / f"{n:02}.png", truth.clip(max=1))
        save(tmp_path / "overlays" / f"{n:02}.png", picture_of(truth))
    assert "Set data.label to the name of the folder" in refusal(tmp_path)
    assert_equal(read_back(tmp_path, label="masks")[1], truths)


def test_a_table_of_paths(tmp_path):
    truths = write_pairs(tmp_path, 6)
    lines = [f"images/{n:02}.png;masks\\{n:02}.png;{n // 2}" for n in range(6)]
    table = tmp_path / "pairs.csv"
    table.write_text("\n".join(["photo;Mask path;patient", *lines, "images/00.png;;9"]))
    dataset, found = read_back(table)
    assert_equal(found, truths)
    assert "skipped 1 example without a label" in dataset.notices[0]
    grouped = prepared(table, group="patient", valid=0.3)
    assert len(grouped.valid) == 2 and len({*(grouped.valid.origins - 2) // 2}) == 1
    rows = open_rows(ImagesSpec(), table, "input", dataset.preprocessing, [])
    assert rows.files[:2].tolist() == ["images/00.png", "images/01.png"]
    (tmp_path / "masks" / "03.png").unlink()
    assert "03.png" in refusal(table) and "pairs.csv, line 5" in refusal(table)


@pytest.mark.parametrize(
    ("encode", "ending", "count"),
    [
        (np.asarray, "png", 3),
        (GREYS.__getitem__, "bmp", 3),
        (COLOURS.__getitem__, "png", 3),
        (lambda mask: GREYS[mask][..., None].repeat(3, axis=2), "png", 3),
        (lambda mask: mask.astype(np.uint16) * 1000, "png", 3),
        (with_palette, "png", 3),
        (lambda mask: with_palette(mask, COLOURS[[0, 1, 1]]), "png", 3),
        (lambda mask: (mask > 0) * np.uint8(255), "png", 2),
        (lambda mask: mask > 0, "png", 2),
    ],
)
def test_masks_are_read_and_written_in_their_own_encoding(tmp_path, encode, ending, count):
    truths = write_pairs(tmp_path, 4, [(20, 24), (31, 17)], encode=encode, ending=ending)
    dataset, found = read_back(tmp_path)
    assert_equal(found, [truth.clip(max=count - 1) for truth in truths])
    style = dataset.preprocessing.info.target.masks
    written = mask_array(mask_url(found[0], style))
    with Image.open(tmp_path / "masks" / f"00.{ending}") as stored:
        assert (written.tolist(), written.dtype) == (
            np.array(stored).tolist(),
            np.array(stored).dtype,
        )
        assert style.background == 0 and list(style.palette) == (stored.getpalette() or [])


def test_palettes_of_each_files_own_go_by_colour(tmp_path):
    truths = write_pairs(tmp_path, 4, encode=with_palette)
    save(tmp_path / "masks" / "01.png", with_palette(2 - truths[1], COLOURS[::-1]))
    save(tmp_path / "masks" / "02.png", COLOURS[truths[2]])
    assert_equal(read_back(tmp_path)[1], truths)


def test_a_mask_may_be_drawn_on_transparency(tmp_path):
    truths = write_pairs(
        tmp_path, 4, encode=lambda m: np.uint8([[9, 9, 9, 0], *[[0, 0, 0, 200]] * 2])[m]
    )
    assert_equal(read_back(tmp_path)[1], [truth.clip(max=1) for truth in truths])


def test_255_beside_small_indices_is_no_label(tmp_path):
    def bordered(mask):
        mask[:2] = 255
        return with_palette(mask, np.arange(768).astype(np.uint8))

    truths = write_pairs(tmp_path, 4, encode=bordered)
    dataset, found = read_back(tmp_path)
    assert dataset.preprocessing.classes == ["0", "1", "2"]
    assert_equal(found, truths)
    assert prepared(tmp_path, ignore_index=None).preprocessing.classes == ["0", "1", "2", "255"]
    assert prepared(tmp_path, ignore_index=[0, 255]).preprocessing.classes == ["1", "2"]


def test_ones_in_some_masks_and_255_in_others_need_a_choice(tmp_path):
    truths = [m.clip(max=1) for m in write_pairs(tmp_path, 4, encode=lambda m: m.clip(max=1))]
    save(tmp_path / "masks" / "01.png", truths[1] * 255)
    assert "Some masks have 0 and 1, and others 0 and 255" in refusal(tmp_path)
    assert_equal(read_back(tmp_path, classes={"background": 0, "cell": [1, 255]})[1], truths)


def test_numbered_objects_are_not_taken_for_classes(tmp_path):
    write_pairs(tmp_path, 4)
    for n in range(4):
        save(tmp_path / "masks" / f"{n:02}.png", np.indices((20, 24), np.uint8)[1] % (9 + n))
    assert "numbered objects" in refusal(tmp_path)
    _, found = read_back(tmp_path, classes={"background": 0, "cell": "rest"})
    assert found[0][0, :11].tolist() == [0, *[1] * 8, 0, 1]


def smoothed(pixels):
    return Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(0.6))


@pytest.mark.parametrize(
    ("values", "names"),
    [
        (GREYS[[0, 2, 2]], ["0", "255"]),
        (GREYS, ["0", "128", "255"]),
        (GREYS[[0, 2, 1]], ["0", "255", "128"]),
        (np.uint8([[0, 0, 0], [0, 255, 0], [255, 0, 0]]), ["0", "#00ff00", "#ff0000"]),
    ],
)
@pytest.mark.parametrize(("blur", "ending"), [(np.asarray, "jpg"), (smoothed, "png")])
def test_blends_of_classes_are_no_classes(tmp_path, values, names, blur, ending):
    truths = write_pairs(tmp_path, 3, [(96, 80)], encode=lambda m: blur(values[m]), ending=ending)
    dataset, found = read_back(tmp_path)
    known = dataset.preprocessing.classes
    assert sorted(known) == sorted(names) and "blends" in dataset.notices[0]
    expected = np.array([known.index(name) for name in names])[np.clip(truths, 0, len(names) - 1)]
    assert (np.array(found) != expected).mean() < 0.004


def test_thin_lines_are_classes(tmp_path):
    write_pairs(tmp_path, 2)
    lines = np.zeros((20, 24), np.uint8)
    lines[3], lines[8], lines[13] = 60, 120, 180
    for name in ("00.png", "01.png"):
        save(tmp_path / "masks" / name, lines)
    assert read_back(tmp_path)[0].preprocessing.classes == ["0", "60", "120", "180"]


@pytest.mark.parametrize(
    ("encode", "ending", "reason"),
    [
        (picture_of, "png", "as photos or maps of depth do"),
        (np.asarray, "jpg", "Save the originals as PNG"),
        (np.zeros_like, "png", "nothing to learn"),
        (lambda mask: mask.astype(np.float32) / 3, "tif", "whole numbers"),
        (np.transpose, "png", "The mask is 24 high × 20 wide"),
    ],
)
def test_what_cannot_be_a_mask_is_refused(tmp_path, encode, ending, reason):
    write_pairs(tmp_path, 4, encode=encode, ending=ending)
    assert reason in refusal(tmp_path)


def test_a_mask_of_another_size_is_resized_to_its_picture(tmp_path):
    truths = write_pairs(tmp_path, 4, encode=lambda mask: mask.repeat(2, 0).repeat(2, 1))
    dataset, found = read_back(tmp_path)
    assert_equal(found, truths)
    assert "4 masks resized to the picture" in dataset.notices[0]


@pytest.mark.parametrize("drawn", ["upright", "as stored", "with its own EXIF"])
def test_a_mask_follows_the_exif_of_its_picture(tmp_path, drawn):
    truths = write_pairs(tmp_path, 4)
    for n, (orientation, turns) in enumerate([(6, 1), (8, 3), (3, 2)]):
        (exif := Image.Exif())[0x0112] = orientation
        stored = np.rot90(truths[n], turns)
        save(tmp_path / "images" / f"{n:02}.png", picture_of(stored), exif=exif)
        if drawn != "upright":
            save(tmp_path / "masks" / f"{n:02}.png", stored, exif=exif if "EXIF" in drawn else b"")
    dataset, found = read_back(tmp_path)
    assert_equal(found, truths)
    assert_equal(dataset.valid.arrays[INPUTS][:, 0] > 150, [truth == 1 for truth in truths])


def test_augmentation_moves_a_picture_and_its_mask_alike(tmp_path):
    write_pairs(tmp_path, 5, [(60, 72)])
    dataset = prepared(tmp_path, rotate=180.0, zoom=0.5, crop=9, flip=True)
    source, rows, keys = dataset.train, np.arange(40) % 4, np.arange(40)
    assert not (
        dataset.preprocessing.signature.inputs.crop or dataset.preprocessing.signature.inputs.flip
    )
    plain, moved = source.take(rows), source.take(rows, keys)
    labelled = moved[TARGET] != 255
    assert ((moved[INPUTS][:, 0] > 130) != (moved[TARGET] == 1))[labelled].mean() < 0.01
    assert (moved[TARGET] != plain[TARGET]).mean(axis=(1, 2)).min() > 0.05
    assert 0.5 < labelled.mean() < 1
    for name, alone in source.take(rows[7:8], keys[7:8]).items():
        assert (alone == moved[name][7:8]).all()
    assert (source.take(rows)[INPUTS] == plain[INPUTS]).all()


def test_later_masks_are_held_to_the_training_masks(tmp_path):
    truths = write_pairs(tmp_path, 5, encode=with_palette)
    fitted = prepared(tmp_path).preprocessing
    save(tmp_path / "masks" / "01.png", COLOURS[truths[1]])
    assert prepared(tmp_path, fitted=fitted).preprocessing == fitted
    save(tmp_path / "masks" / "01.png", truths[2])
    assert "differ from those" in refusal(tmp_path, fitted=fitted)
    save(tmp_path / "masks" / "01.png", truths[1] * 7)
    with pytest.raises(InputError, match=r"(?s)01\.png.*no class: 7, 14"):
        read_examples(ImagesSpec(), tmp_path, "input", fitted, [])


def test_masks_are_not_predicted_and_pictures_named_like_them_are(tmp_path):
    write_pairs(tmp_path / "cells", 5)
    fitted = prepared(tmp_path / "cells").preprocessing
    classes(tmp_path / "new", ["unlabelled"], each=2)
    save(tmp_path / "new" / "other" / "x.png", picture_of(shapes(0)))
    for folder, count in {"cells": 5, "new": 3}.items():
        assert len(open_rows(ImagesSpec(), tmp_path / folder, "input", fitted, [])) == count


def test_keys_of_masks_are_refused_for_classes(tmp_path):
    assert "data.rotate" in refusal(classes(tmp_path), rotate=30.0)
    assert "has no picture with a mask" in refusal(tmp_path, task="segmentation")


def test_no_predicted_mask_replaces_another_or_leaves_its_folder():
    assert mask_names(["x/a.jpg", "x/a.png", "x/y/b.jpg"]) == ["a.jpg.png", "a.png.png", "y/b.png"]
    assert mask_names(["../a.jpg", "/b/c.jpg", "d\\e.jpg"]) == ["_/a.png", "b/c.png", "d/e.png"]


@pytest.mark.parametrize("with_copies", [False, True])
def test_many_folders_are_held_out_whole(tmp_path, with_copies):
    for case in range(10):
        write_pairs(tmp_path / f"case{case}", 3, first=3 * case - with_copies * (case % 2))
    dataset = prepared(tmp_path, valid=0.3, test=0.2)
    splits = (dataset.train, dataset.valid, dataset.test)
    cases = [{file.split("/")[0] for file in each.locate(slice(None)).files} for each in splits]
    assert all(cases) and sum(map(len, cases)) == 10
    assert sum("10 folders stay in one split" in notice for notice in dataset.notices) == 1
    assert not any("also" in notice for notice in dataset.notices)
    assert any("Copies are kept" in notice for notice in dataset.notices) == with_copies
    assert prepared(tmp_path, fitted=dataset.preprocessing, valid=0.3, test=0.2).valid


@pytest.mark.parametrize("names", [("face", "mask"), ("photo", "label")])
def test_classes_that_are_named_like_masks_are_told_the_way_out(tmp_path, names):
    pixels = np.random.default_rng(0).integers(256, size=(2, 5, 24, 24, 3), dtype=np.uint8)
    for at, name in enumerate(names):
        for number, picture in enumerate(pixels[at]):
            save(tmp_path / name / f"{number + 7 * (name == 'label')}.jpg", picture)
    assert "set data.layout=classes" in refusal(tmp_path)
    assert "data.layout" not in refusal(tmp_path, task="segmentation")
    assert prepared(tmp_path, layout="classes").preprocessing.classes == sorted(names)


def test_a_pretrained_model_is_refused_by_its_key(tmp_path):
    write_pairs(tmp_path, 5)
    with pytest.raises(InputError, match=r"model\.name: A pretrained model cannot predict masks"):
        prepare(ImagesSpec(path=str(tmp_path)), framing=Framing())


def test_parquet_as_a_frame_is_stored_has_masks_by_its_columns(tmp_path):
    write_pairs(tmp_path, 5)
    paths = {name: [f"{name}s/{at:02}.png" for at in range(5)] for name in ("image", "mask")}
    pq.write_table(pa.table(paths), table := tmp_path / "data.parquet")
    assert prepared(table).preprocessing.label_kind == "segmentation"
    pq.write_table(pa.table(paths | {"mask": [1, 0, 1, 0, 0]}), table)
    assert not holds_masks(table, None, None)
    table.write_bytes(b"broken")
    assert not holds_masks(table, None, None)
