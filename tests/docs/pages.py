"""The manual's pages, and the examples in them."""

import re
import shlex

from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def files(page):
    """Return the blocks of Python and YAML that name a file in their first line, by that name."""
    found = [*blocks(page, "python"), *blocks(page, "yaml")]
    names = [re.match(r"# (\S+\.(?:py|yaml))\n", block) for block in found]
    return {name[1]: block for name, block in zip(names, found, strict=True) if name}


def lines(script):
    """Return the words of each command of a shell script."""
    split = (shlex.split(line, comments=True) for line in script.replace("\\\n", " ").split("\n"))
    return [words for words in split if words]


def train_commands(page):
    """Return the arguments of each `train` in a page's scripts, under srun and torchrun too."""
    return [
        words[words.index(program) + 1 :]
        for script in blocks(page, "sh")
        for words in lines(script)
        for program in ("train", "trainer")
        if program in words
    ]
