"""The manual's Python examples run, and its relative links resolve."""

import re

import pytest

from support.processes import REPOSITORY_ROOT

PAGE_PATHS = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/**/*.md")])
PAGES = {path: path.read_text("utf-8") for path in PAGE_PATHS}
EXAMPLES = {
    f"{path.relative_to(REPOSITORY_ROOT)}-{index}": code
    for path, page in PAGES.items()
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
}
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!http)(?P<file>[^)#]*)#?(?P<anchor>[^)]*)\)")


def list_anchors(path):
    """Return a page's heading anchors as GitHub generates them, without punctuation."""
    headings = re.findall(r"^#+ (.*)", PAGES.get(path, ""), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", EXAMPLES)
def test_python_example_prints_german(name, server, capsys):
    exec(EXAMPLES[name].replace("localhost:50051", server.address), {})

    assert re.search("Hund|Park", capsys.readouterr().out)


def test_relative_links_resolve():
    broken_links = []
    for path, page in PAGES.items():
        for file, anchor in RELATIVE_LINK_PATTERN.findall(page):
            target = (path.parent / file).resolve() if file else path
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append((path.name, file, anchor))

    assert broken_links == []
