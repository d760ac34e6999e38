"""A folder appears whole or not at all, and replaces only an earlier export."""

import pytest

from trainer.errors import InputError
from trainer.export.folder import check_folder, creating_folder


def write(output, **files):
    with creating_folder(output) as folder:
        (folder / "base").mkdir()
        for name, text in files.items():
            (folder / "base" / name).write_text(text)


def contents(output):
    return {path.name: path.read_text() for path in (output / "base").iterdir()}


def test_an_earlier_export_is_replaced_whole_and_only_by_a_finished_one(tmp_path):
    output = tmp_path / "new" / "model"
    write(output, a="1", b="2")
    with pytest.raises(KeyboardInterrupt), creating_folder(output) as folder:
        (folder / "a").write_text("half")
        raise KeyboardInterrupt
    assert contents(output) == {"a": "1", "b": "2"}
    write(output, a="3")
    assert contents(output) == {"a": "3"}
    assert list(output.parent.iterdir()) == [output]


@pytest.mark.parametrize("name", ["README.md", "base/a", "base/notes.txt"])
def test_a_file_that_the_user_added_or_changed_is_kept(tmp_path, name):
    write(output := tmp_path / "model", a="1")
    (output / name).write_text("2")
    with pytest.raises(InputError, match=f"It holds {name}"):
        write(output, a="3")
    assert (output / name).read_text() == "2"


def test_a_link_stays_and_an_empty_folder_is_filled(tmp_path):
    (tmp_path / "empty").mkdir()
    (link := tmp_path / "link").symlink_to("empty")
    write(link, a="1")
    assert link.is_symlink() and contents(tmp_path / "empty") == {"a": "1"}


def test_a_file_and_the_working_directory_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="inside it"):
        check_folder(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="A file has this name"):
        check_folder(tmp_path / "file")


def test_what_a_killed_export_left_is_cleared_and_a_live_one_is_not(tmp_path):
    (dead := tmp_path / ".export.1.partial").mkdir()
    (dead / "lock").touch()
    with creating_folder(tmp_path / "slow") as folder:
        write(tmp_path / "quick", a="1")
        assert folder.exists() and not dead.exists()
