"""docs/tutorial.md shows what the compiler does today."""

import re

from tools import tutorial

PACKAGE = tutorial.PAGE.parents[1] / "tenjit"


def test_the_excerpts_are_current():
    assert tutorial.PAGE.read_text() == tutorial.page(), "run python -m tools.tutorial"


def test_the_files_that_it_names_exist():
    names = re.findall(r"`((?!tests/|tools/)[\w/]+\.py|[\w/]+/)`", tutorial.PAGE.read_text())
    assert len(names) > 20
    assert [name for name in names if not (PACKAGE / name).exists()] == []
