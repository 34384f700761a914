"""The manual's examples run, and its links lead somewhere."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from headrace.cluster.quiet import quiet_variables

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGE_TIMEOUT_S = 150


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def script_of(page):
    """The page's Python blocks, each on the lines that it has in the page, so that tracebacks point there."""
    script = ""
    for token in parse(page):
        if token.type == "fence" and token.info.split()[:1] == ["python"]:
            script += "\n" * (token.map[0] + 1 - script.count("\n")) + token.content
    return script


def run(script, folder):
    """Run a script in a fresh process, and return its exit status and output."""
    home, work, log = folder / "home", folder / "work", folder / "output.txt"
    home.mkdir()
    work.mkdir()
    (work / "page.py").write_text(script, encoding="utf-8")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HEADRACE_", "RAY_"))}
    env.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    env |= {
        **quiet_variables(home),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{env.get('PATH', os.defpath)}",
    }
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", "page.py"],
            cwd=work,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        status = process.wait(PAGE_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        status = f"still running after {PAGE_TIMEOUT_S} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return status, log.read_text(encoding="utf-8", errors="replace")


def anchors_of(page):
    anchors, tokens = set(), parse(page)
    for token, inline in pairwise(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in inline.children)
            anchor = base = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            repeats = 0
            while anchor in anchors:
                repeats += 1
                anchor = f"{base}-{repeats}"
            anchors.add(anchor)
    return anchors


def broken_links(page):
    broken = []
    for child in (child for token in parse(page) for child in token.children or ()):
        link = child.attrGet("href") or child.attrGet("src")
        url = urlsplit(link or "")
        if not link or url.scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (
            url.fragment and target.suffix == ".md" and unquote(url.fragment) not in anchors_of(target)
        ):
            broken.append(link)
    return broken


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=name_of)
def test_examples_run(page, tmp_path):
    status, output = run(script_of(page), tmp_path)
    assert status == 0, output


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_a_faulty_page_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`\n```python\nx = 0\n```\n```py\nnot run\n```\n```python\n1 / x\n```\n"
        "[good](page.md#a-title) [gone](gone.md) [moved](#other) `[code](no.md)` [mail](mailto:x)\n"
    )
    status, output = run(script_of(page), tmp_path)
    assert status == 1
    assert "line 9" in output
    assert "ZeroDivisionError" in output
    assert broken_links(page) == ["gone.md", "#other"]
