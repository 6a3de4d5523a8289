"""The manual's code runs, and what it names exists."""

import inspect
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, SAMPLE, encoded, picture, run, write_rows

import webloader

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"```(python|sh)\n(.*?)```", re.DOTALL)


@pytest.mark.filterwarnings("ignore:No GPU was found", "ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.stem == "trainers" else [])
        for page in PAGES
        if BLOCK.search(page.read_text())
    ],
)
def test_the_code_runs(page, web, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    shutil.copytree(ROOT / "testdata", "testdata")
    for n, name in enumerate(["images/cat/0.jpg", "images/dog/0.jpg", "data/train-000.tgz", "data/train-001.tgz"]):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(encoded(picture(70, 90), "JPEG") if n < 2 else Path(SAMPLE).read_bytes())
    write_rows(
        "data/train-0.parquet", [{"image": {"bytes": encoded(picture(70, 90), "JPEG"), "path": None}, "label": 0}]
    )
    write_rows("data/0.jsonl.gz", [{"text": "One."}])
    scope = {"__name__": "__main__"}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code.replace("https://example.com", web.url), scope)
        elif code.startswith("webloader"):
            run("sh", "-ec", code.replace("https://example.com", web.url))
    scope.clear()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    for path, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert [name for name in re.findall(r"`(test_\w+)`", page.read_text()) if f"def {name}(" not in tests] == []


def test_every_public_name_and_argument_is_documented():
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("reference", "mixing", "index", "feeds"))
    names = [*webloader.__all__, *inspect.signature(webloader.MultiWebLoader).parameters]
    assert [name for name in names if not re.search(rf"`(webloader\.)?{name}\b", text)] == []
