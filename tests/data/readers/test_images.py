"""Folders, tables of paths and IDX files."""

import os
import shutil

import numpy as np
import pytest

from tests.data.pictures import classes, prepared, save, write_idx
from tests.data.tables import read_inputs
from trainer.data import cache, read_examples
from trainer.data.formats.pictures import files
from trainer.errors import InputError
from trainer.schema.data import ImagesSpec
from trainer.signature import INPUTS, TARGET


def refusal(path, **options):
    with pytest.raises(InputError) as caught:
        prepared(path, **options)
    return str(caught.value)


def test_litter_and_upper_case_change_nothing(tmp_path):
    clean, messy = classes(tmp_path / "clean"), classes(tmp_path / "messy")
    for name in (".DS_Store", "dark/Thumbs.db", "dark/._0.png", "light/notes.txt", "README"):
        (messy / name).write_text("no picture")
    classes(messy / "__MACOSX")
    classes(messy / "dark" / ".ipynb_checkpoints")
    (messy / "light/4.png").rename(messy / "light/4.PNG")
    (messy / "light/loop").symlink_to(messy)
    dataset = prepared(messy)
    assert dataset.preprocessing == prepared(clean).preprocessing
    assert dataset.preprocessing.classes == ["dark", "light"]
    assert (len(dataset.train), len(dataset.valid), dataset.test) == (8, 2, None)
    (notice,) = dataset.notices
    assert "ignored 2 files" in notice and "light/notes.txt" in notice


def test_mixed_sizes_come_to_their_median(tmp_path):
    classes(tmp_path, size=(150, 300))
    save(tmp_path / "dark/odd.jpg", np.zeros((9, 5), np.uint8))
    assert prepared(tmp_path).train.arrays[INPUTS].shape[1:] == (3, 64, 128)
    assert prepared(tmp_path, size=[6, 4], channels=1).train.arrays[INPUTS].shape[1:] == (1, 6, 4)


def test_held_out_folders_are_matched_by_name(tmp_path):
    classes(tmp_path / "Train", ["dark", "light", "middle"])
    classes(tmp_path / "val", ["Middle"], each=2)
    save(tmp_path / "test/unknown.png", np.zeros((8, 8), np.uint8))
    dataset = prepared(tmp_path)
    assert (len(dataset.train), dataset.valid.arrays[TARGET].tolist(), dataset.test) == (
        15,
        [2, 2],
        None,
    )
    assert "no example of: dark, light" in str(dataset.notices)
    assert "test has no class folders" in str(dataset.notices)
    assert len(prepared(tmp_path, valid=0.2).valid) == 3

    classes(tmp_path / "val", ["purple"])
    assert refusal(tmp_path).startswith(f'{tmp_path}/val/purple: "purple" is not a class')


@pytest.mark.parametrize("names", [["bus", "train"], ["01", "1", "NA"]])
def test_a_folder_s_name_is_its_class(tmp_path, names):
    assert prepared(classes(tmp_path, names)).preprocessing.classes == names


def test_folders_named_by_numbers_can_be_regressed_on(tmp_path):
    dataset = prepared(classes(tmp_path, ["10", "30"]), "regression", valid=0.0)
    assert dataset.preprocessing.label.mean == 20


def test_every_broken_picture_is_named(tmp_path):
    classes(tmp_path, size=(40, 40))
    for name in ("dark/1.png", "light/3.png"):
        os.truncate(tmp_path / name, 200)
    message = refusal(tmp_path)
    assert "dark/1.png: The picture cannot be read" in message and "light/3.png" in message
    (tmp_path / "dark/page.jpg").write_text("<html>")
    (tmp_path / "dark/gone.jpg").symlink_to("nowhere")
    message = refusal(tmp_path)
    assert "page.jpg: It is not a picture" in message and "gone.jpg: There is no such" in message


def test_limits_hold_before_anything_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "read_pixels", lambda *_, **__: pytest.fail("decoded"))
    monkeypatch.setattr(cache, "MAX_BYTES", 2**20)
    assert "data.size: That comes to" in refusal(classes(tmp_path / "few"), size=256)
    for number in range(1001):
        (tmp_path / f"many/{number}").mkdir(parents=True)
        (tmp_path / f"many/{number}/a.png").touch()
    assert "1,001 class folders; the limit is 1,000" in refusal(tmp_path / "many")


def test_keys_that_cannot_apply_are_refused(tmp_path):
    assert "no pictures" in refusal(tmp_path)
    classes(tmp_path)
    assert refusal(tmp_path, label="kind").startswith("data.label")
    assert refusal(tmp_path, crop=8).startswith("data.crop")
    assert "no class folders" in refusal(tmp_path / "dark")


def test_data_may_move_but_not_change(tmp_path):
    fitted = prepared(classes(tmp_path / "a")).preprocessing
    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    assert prepared(moved, fitted=fitted).preprocessing is fitted
    save(moved / "dark/0.png", np.zeros((8, 8, 3), np.uint8))
    assert "differ from those that the run began with" in refusal(moved, fitted=fitted)


def test_cached_pictures_are_decoded_once(tmp_path, monkeypatch):
    in_memory = prepared(classes(tmp_path / "a"))
    monkeypatch.setenv("TRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "IN_MEMORY_BYTES", 0)
    prepared(tmp_path / "a")
    monkeypatch.setattr(files, "read_pixels", lambda *_, **__: pytest.fail("decoded"))
    mapped = prepared(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    assert isinstance(mapped.train.arrays[INPUTS], np.memmap)
    assert np.array_equal(mapped.train.arrays[INPUTS], in_memory.train.arrays[INPUTS])
    assert mapped.preprocessing == in_memory.preprocessing


def listing(folder, row="{name}\\{number}.png;{name}", header="File;kind"):
    rows = [row.format(name=name, number=n) for name in ("dark", "light") for n in range(5)]
    (folder / "list.csv").write_text("\n".join([header, *rows]))
    return folder / "list.csv"


def test_a_table_lists_paths_from_its_own_folder(tmp_path):
    by_folder = prepared(classes(tmp_path))
    by_table = prepared(listing(tmp_path), label="kind")
    assert by_table.preprocessing.digests == by_folder.preprocessing.digests
    (tmp_path / "light/2.png").unlink()
    message = refusal(tmp_path / "list.csv", label="kind")
    assert "light/2.png: There is no such file" in message and "list.csv, line 9" in message


def test_a_table_can_give_numbers_or_several_classes(tmp_path):
    table = listing(
        classes(tmp_path), "{name}/{number}.png,{number}.5,{name}|n{number}", "f,age,tags"
    )
    assert prepared(table, label="age").label_kind == "regression"
    assert (
        prepared(table, "multilabel", label="tags").train.arrays[TARGET].sum(1).tolist() == [2] * 8
    )
    assert "Name the column to predict" in refusal(table)


def test_eval_and_predict_take_a_folder_a_picture_or_a_table(tmp_path):
    fitted = prepared(classes(tmp_path)).preprocessing
    table = listing(tmp_path)
    (tmp_path / "dark/0.png").rename(os.fsdecode(bytes(tmp_path) + b"/dark/\xe9.png"))
    assert (
        read_inputs(ImagesSpec(), tmp_path, "input", fitted, [])[1]["path"][4] == "dark/\\xe9.png"
    )
    classes(tmp_path)
    for path, column, first, targets in [
        (tmp_path / "light", "path", "0.png", [1] * 5),
        (tmp_path / "light/3.png", "path", "3.png", [1]),
        (table, "File", "dark\\0.png", [0] * 5 + [1] * 5),
    ]:
        inputs, carried = read_inputs(ImagesSpec(), path, "input", fitted, [])
        split = read_examples(ImagesSpec(), path, "input", fitted, [])
        assert (carried[column][0], split.arrays[TARGET].tolist()) == (first, targets)
        assert np.array_equal(inputs, split.arrays[INPUTS])


@pytest.fixture
def idx(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 6, 4), np.uint8)
    labels = np.arange(30) % 3
    write_idx(tmp_path / "train-images-idx3-ubyte.gz", pixels[:20])
    write_idx(tmp_path / "train-labels-idx1-ubyte.gz", labels[:20])
    write_idx(tmp_path / "t10k-images.idx3-ubyte", pixels[20:])
    write_idx(tmp_path / "t10k-labels.idx1-ubyte", labels[20:])
    return pixels, labels


def test_idx_files_bring_their_test_set(tmp_path, idx):
    pixels, labels = idx
    dataset = prepared(tmp_path, valid=0.0)
    assert np.array_equal(dataset.train.arrays[INPUTS][:, 0], pixels[:20])
    assert np.array_equal(dataset.test.arrays[INPUTS][:, 0], pixels[20:])
    assert np.array_equal(dataset.test.arrays[TARGET], labels[20:])
    scaled, inputs = pixels[:20] / 255, dataset.preprocessing.features.inputs
    assert (*inputs.mean, *inputs.deviation) == pytest.approx(
        (scaled.mean(), scaled.std()), abs=1e-3
    )
    alone = prepared(tmp_path / "train-images-idx3-ubyte.gz", size=8, channels=3)
    assert (alone.train.arrays[INPUTS].shape, alone.test) == ((16, 3, 8, 8), None)


def test_damaged_idx_files_are_refused(tmp_path, idx):
    for name in ("train-images-idx3-ubyte.gz", "t10k-images.idx3-ubyte"):
        whole = (tmp_path / name).read_bytes()
        for content in (whole[:-9], whole[:6], b"", whole + b"more", b"<html>" * 9):
            (tmp_path / name).write_bytes(content)
            assert refusal(tmp_path).startswith(f"{tmp_path / name}: The file cannot be read")
        (tmp_path / name).write_bytes(whole)
    write_idx(tmp_path / "t10k-labels.idx1-ubyte", idx[1])
    assert "shape [30], for 10 pictures" in refusal(tmp_path)
    (tmp_path / "t10k-labels.idx1-ubyte").unlink()
    assert "labels are missing" in refusal(tmp_path)
