"""The manual names only keys, pages and headings that exist."""

import re
import sys

import pytest

from tests.docs.pages import PAGES, prose
from tests.support import ROOT, shared
from trainer.schema import shape
from trainer.schema.reference import reference

FILE_ENDINGS = ("safetensors", "onnx", "pt2", "ckpt", "json", "yaml", "py", "csv", "md", "enc")


def exists(key):
    return shape.shape_at(tuple(key.removesuffix("._target_").split("."))).known


def test_the_config_reference_is_current():
    command = f"{sys.executable} -m trainer.schema.reference > docs/config.md"
    assert (ROOT / "docs/config.md").read_text() == reference(), f"Run: {command}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_keys_exist(page):
    groups = "|".join(shape.ROOT.names)
    assert not exists("optimizer.lrr")
    named = re.findall(rf"[` ]((?:{groups})(?:\.[a-z_0-9]+)+)(?=[`=])", page.read_text())
    unknown = {key for key in named if not exists(key) and not key.endswith(FILE_ENDINGS)}
    assert unknown <= {"data._label_", "model.activation.negative_slope"}  # of users' classes


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [str(page.relative_to(ROOT)) for page in PAGES if page.name != "README.md"]
    assert [page for page in pages if f"]({page})" not in readme] == []


def test_contributing_names_paths_that_exist():
    paths = re.findall(r"`([\w./]+/[\w.]*)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert len(paths) > 30
    roots = ROOT, ROOT / "trainer"
    missing = [path for path in paths if not any((root / path).exists() for root in roots)]
    assert [path for path in missing if "NAME" not in path] == []


def test_every_mindspore_option_is_mapped():
    spec = shared("mindspore/spec.md").read_text()
    options = re.findall(r"[`(, ]([a-z_]{4,})=(?!\")", spec)
    classes = re.findall(r"^\*\*([A-Z]\w+)\*\*", spec, re.MULTILINE)
    page = (ROOT / "docs/from-mindspore.md").read_text()
    assert len(options) > 50
    assert [name for name in options + classes if name not in page] == []
