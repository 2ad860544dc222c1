"""A search of the manual for one of the field's usual terms finds the section that explains it."""

import re

import pytest

from tests.support import ROOT

SECTIONS = {
    "preemption": ("memory.md", "Preemption"),
    "prefix cache": ("memory.md", "Prefix caching"),
    "prefix caching": ("memory.md", "Prefix caching"),
    "prefill": ("memory.md", "Chunked prefill"),
    "chunked prefill": ("memory.md", "Chunked prefill"),
    "KV cache": ("memory.md", "The KV cache"),
    "speculative decoding": ("python-api.md", "Speculative decoding"),
    "tool parsing": ("tools.md", "Tool parsing"),
    "tool call parser": ("tools.md", "Tool parsing"),
    "weight loading": ("models.md", "Weight loading"),
}


@pytest.mark.parametrize("term", SECTIONS)
def test_a_search_finds_the_explanation(term):
    page, heading = SECTIONS[term]
    text = (ROOT / "docs" / page).read_text()
    section = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    # A term that is broken over two lines does not count, since grep would miss it.
    assert re.search(term, section, re.IGNORECASE)


def test_the_readme_fits_two_screens_and_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert len(readme.splitlines()) <= 80
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", readme))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}
