"""The manual's samples run, its advice holds, and its links, file names, messages and signatures are real."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import torch_cdist_safe
from support import oracle
from torch_cdist_safe import Index, cdist, cdist_chunks, distributed, knn, patch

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
    return names


def run_on_a_rank(device, page):
    """Returns nothing, since the samples' names cannot be sent between processes."""
    run_samples(device, page)


@pytest.mark.parametrize("page", [page for page in PAGES if samples_of(page) and page != FOR_EVERY_RANK])
def test_samples(page):
    run_samples("cpu", page)


def test_distributed_samples(ranks):
    assert samples_of(FOR_EVERY_RANK)
    ranks.run(run_on_a_rank, FOR_EVERY_RANK)


def test_the_gaussian_process_matches_a_direct_solve():
    names = run_samples("cpu", "docs/reductions.md")
    x, new_x, y = names["x"], names["new_x"], names["y"].double()
    covariance, across = (torch.exp(-((oracle.distances(a, x) / 0.3) ** 2) / 2) for a in (x, new_x))
    mean = across @ torch.linalg.solve(covariance + names["noise"] ** 2 * torch.eye(len(x)), y)
    assert (names["posterior_mean"] - mean).abs().max() < 0.01


def test_chunks_of_a_network_need_the_recipe():
    names = run_samples("cpu", "docs/reductions.md")
    network, embeddings = names["network"], names["network"](names["x"])
    (expected,) = torch.autograd.grad(
        cdist(embeddings, embeddings).neg().exp().sum(), network.weight, retain_graph=True
    )
    torch.testing.assert_close(network.weight.grad, expected, rtol=1e-4, atol=0)
    (_, first), (_, second), *_ = cdist_chunks(embeddings, embeddings, max_bytes=2**20)
    first.sum().backward()
    with pytest.raises(RuntimeError, match="through the graph a second time"):
        second.sum().backward()


def test_empty_slots_need_the_recipe():
    names = run_samples("cpu", "docs/neighbours.md")
    queries, rows, temperature = names["queries"].detach(), names["database"][:3], names["temperature"]
    (expected,) = torch.autograd.grad(torch.exp(-oracle.distances(queries, rows) / temperature).sum(), temperature)
    torch.testing.assert_close(temperature.grad, expected)
    distances, indices = knn(queries, rows, 5)
    masked_too_late = torch.exp(-distances / temperature).where(indices >= 0, 0)
    assert torch.autograd.grad(masked_too_late.sum(), temperature)[0].isnan()


def test_editing_in_place_needs_a_copy():
    x = torch.randn(30, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        cdist(x, x).fill_diagonal_(torch.inf).amin(-1).sum().backward()
    of_copy = torch.autograd.grad(cdist(x, x).clone().fill_diagonal_(torch.inf).amin(-1).sum(), x)
    torch.testing.assert_close(of_copy, torch.autograd.grad(knn(x, x, exclude_self=True).distances.sum(), x))


def test_a_profile_shows_that_patch_misses_a_formula():
    x = torch.randn(30, 3)
    with patch(), torch.profiler.profile() as profile:
        (x * x).sum(1)[:, None] + (x * x).sum(1) - 2 * x @ x.T
    assert {event.name.partition("::")[0] for event in profile.events()} & {"aten", "torch_cdist_safe"} == {"aten"}


def test_listed_messages_are_in_the_source():
    of_torch_and_cuda = {
        "no kernel image is available",
        "CUDA driver version is insufficient",
        "does not have a sharding strategy registered",
        "modified by an inplace operation",
    }
    folders = ("torch_cdist_safe", "csrc", "build_support")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".cpp", ".cu")]
    source = "".join(map(text_of, paths))
    section = text_of("docs/errors.md").partition("## Messages of this package")[2].partition("\n## ")[0]
    messages = re.findall(r"`(.*?)`", "".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)))
    assert len(messages) > 20 and {message for message in messages if message not in source} <= of_torch_and_cuda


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
        assert re.search(rf"`{name}[`(]", text_of("docs/api.md")), name


def test_every_public_function_is_listed_with_its_parameters():
    functions = {name: getattr(torch_cdist_safe, name) for name in torch_cdist_safe.__all__ if name.islower()}
    listed = dict(re.findall(r"^\| `([\w.]+)\((.*?)\)` \|", text_of("docs/api.md"), re.MULTILINE))
    index = Index(torch.zeros(1, 1))
    functions |= {
        "distributed.knn": distributed.knn,
        "Index": Index,
        "Index.knn": index.knn,
        "Index.radius": index.radius,
    }
    for name, function in functions.items():
        assert re.findall(r"(?:^|, )(\w+)", listed[name]) == list(inspect.signature(function).parameters), name
