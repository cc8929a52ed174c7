"""The manual's samples run, its links and file names lead somewhere, and its signatures are the real ones."""

import inspect
import re
from pathlib import Path

import pytest

import torch_cdist_safe
from torch_cdist_safe import distributed

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
FOR_EVERY_RANK = "docs/distributed.md"


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def samples_of(page):
    """Each sample keeps its line numbers, for the traceback."""
    text = text_of(page)
    found = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, sample.start(1)) + sample[1] for sample in found]


def run_samples(device, page):
    names = {}
    for sample in samples_of(page):
        exec(compile(sample, ROOT / page, "exec"), names)


@pytest.mark.parametrize("page", [page for page in PAGES if samples_of(page) and page != FOR_EVERY_RANK])
def test_samples(page):
    run_samples("cpu", page)


def test_distributed_samples(ranks):
    assert samples_of(FOR_EVERY_RANK)
    ranks.run(run_samples, FOR_EVERY_RANK)


def test_links():
    for page in PAGES:
        text = re.sub(r"<!--.*?-->|```.*?```", "", text_of(page), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT / page).parent / path if path else ROOT / page
            assert target.exists(), f"{page} links to {path}"
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page} links to {path}#{anchor}"
    assert all(f"]({page})" in text_of("README.md") for page in PAGES[1:])


@pytest.mark.parametrize("page", PAGES)
def test_named_files_exist(page):
    """A page may leave out the first folders of a path."""
    folders = ("torch_cdist_safe", "csrc", "tests", "bench", "examples", "build_support")
    paths = [f"/{path.relative_to(ROOT).as_posix()}" for folder in folders for path in (ROOT / folder).rglob("*")]
    names = re.findall(r"`([\w/]+(?:/|\.(?:py|h|cpp|cuh|cu)))`", text_of(page))
    paths += [f"/{name}" for name in (*folders, "setup.py")]
    assert [name for name in names if not any(path.endswith(f"/{name.rstrip('/')}") for path in paths)] == []


def test_every_public_name_is_documented():
    for name in (*torch_cdist_safe.__all__, "__version__"):
        assert re.search(rf"`{name}`|^## {name}$", text_of("docs/api.md"), re.MULTILINE), name


def test_every_public_function_is_listed_with_its_parameters():
    functions = {name: getattr(torch_cdist_safe, name) for name in torch_cdist_safe.__all__ if name.islower()}
    listed = dict(re.findall(r"^    ([\w.]+)\((.*)\)$", text_of("docs/api.md"), re.MULTILINE))
    for name, function in {**functions, "distributed.knn": distributed.knn}.items():
        assert re.findall(r"(?:^|, )(\w+)", listed[name]) == list(inspect.signature(function).parameters), name
