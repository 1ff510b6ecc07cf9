"""The examples and the docs: their code runs, their links resolve, and generated pages match."""

import re
import runpy
import shlex
import sys
from pkgutil import resolve_name

import pytest
from support.helpers import ROOT

from caps_plugins import engine
from caps_plugins.cli.parser import build_parser
from caps_plugins.routing.factory import ROUTING_CLASSES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
UNEXECUTED_LANGUAGES = {"text", "json", "toml", "yaml", "csv"}


def parse_code_blocks(text):
    """Return `(language, code)` pairs, and fail on any block that would otherwise go unchecked."""
    blocks = CODE_BLOCK.findall(text)
    assert 2 * len(blocks) == len(re.findall("```|~~~", text)), "a code fence was not matched"
    unknown = {language for language, _ in blocks} - {"python", "sh", *UNEXECUTED_LANGUAGES}
    assert not unknown, f"code blocks have the unknown languages {unknown}"
    return blocks


def parse_caps_commands(script):
    """Return the arguments of each `caps` command in a shell script."""
    commands = []
    for line in script.replace("\\\n", " ").splitlines():
        for command in re.split(r"&&| \| ", re.sub(r"(^| )#.*", "", line)):
            words = shlex.split(command.partition(" >")[0])
            for program in {"caps", "caps_plugins.cli"}.intersection(words):
                commands.append(words[words.index(program) + 1 :])
    return commands


def get_anchors(text):
    """Return the anchors that GitHub generates for the headings in `text`."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(page):
    prose = re.sub(r"`[^`]*`", "code", CODE_BLOCK.sub("", page.read_text(encoding="utf-8")))
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in get_anchors(target.read_text("utf-8"))):
            broken_links.append(link)
    return broken_links


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem
)
def test_example_learns(path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [path.name, "--offline"])
    runpy.run_path(str(path))
    assert int(re.findall(r": (\d+)%", capsys.readouterr().out)[-1]) >= 50


@pytest.mark.slow
@each_page
def test_page_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = parse_code_blocks(page.read_text(encoding="utf-8"))
    namespace, original_routings = {}, dict(ROUTING_CLASSES)
    try:
        for language, code in blocks:
            if language == "python":
                exec(code, namespace)
    finally:
        ROUTING_CLASSES.clear()
        ROUTING_CLASSES.update(original_routings)

    script = "".join(code for language, code in blocks if language == "sh")
    for arguments in parse_caps_commands(script):
        args = build_parser().parse_args(arguments)
        if args.command in ("train", "config") and not args.config.endswith(".py"):
            engine.load_config(args.config, options=engine.parse_options(args.cfg_options))


@each_page
def test_links_resolve(page):
    assert find_broken_links(page) == []


def test_broken_links_and_anchors_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `caps` CLI\n[a](#the-caps-cli) [b](page.md#cli) [c](missing.md)")
    assert find_broken_links(page) == ["page.md#cli", "missing.md"]


@pytest.mark.parametrize(
    "text", ["```py\n1\n```", "```\n1\n```", "  ```python\n  1\n  ```", "```python title\n1\n```"]
)
def test_unrecognized_code_blocks_fail(text):
    with pytest.raises(AssertionError, match="code"):
        parse_code_blocks(text)


def test_commands_are_parsed_with_prefixes_quotes_and_redirections():
    script = 'A=1 caps predict \\\n m --columns "x y z" > out.csv  # caps list\nmake test'
    assert parse_caps_commands(script) == [["predict", "m", "--columns", "x y z"]]


@pytest.mark.slow
def test_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["render_pages"]()
    stale_pages = [path.name for path, text in pages.items() if path.read_text("utf-8") != text]
    assert len(pages) == 3
    assert stale_pages == [], "run `python docs/generate.py`"


@pytest.mark.slow
def test_released_names_still_exist():
    lines = (ROOT / "tests/support/released_names.txt").read_text().splitlines()
    names = [line for line in lines if not line.startswith("#")]
    assert names
    for name in names:
        assert resolve_name(name) is not None
