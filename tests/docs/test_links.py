"""Checks the links and source paths in the Markdown files."""

import re

import pytest
import tiny

PAGES = [tiny.ROOT / "README.md", tiny.ROOT / "CONTRIBUTING.md", *sorted((tiny.ROOT / "docs").glob("*.md"))]


def list_anchors(page):
    """Returns the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    for path in re.findall(r"`((?:common|configs|detr_jax|pix2seq_jax|tests)/[\w/.]*)`", page.read_text()):
        assert (tiny.ROOT / path).exists(), path
