"""The manual's links lead somewhere, and it names all that users can set or call."""

import re
from pathlib import Path

import pytest

from gateway.api import headers
from gateway.api.operations import OPERATIONS
from gateway.cli import COMMANDS, app
from gateway.config.schema import Config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def missing(names):
    assert names
    return sorted(name for name in names if not re.search(rf"(?<![\w-]){name}(?![\w-])", MANUAL))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert set(others) - {target for target, _ in links(readme)} == set()


def test_every_key_is_named():
    schema = Config.model_json_schema()
    sections = [schema, *schema["$defs"].values()]
    assert missing({key for each in sections for key in each.get("properties", ())}) == []


def test_every_flag_is_named():
    flags = {
        argument.name
        for name in COMMANDS
        for argument in app[name].assemble_argument_collection()
        if argument.name.startswith("--")
    }
    assert missing(flags) == []


def test_every_inference_route_and_header_is_named():
    ours = {value.decode() for value in vars(headers).values() if isinstance(value, bytes)}
    assert missing({operation.path for operation in OPERATIONS} | ours) == []
