"""The examples of the README and the manual run as they are written."""

import re
import shutil
from importlib import import_module
from pathlib import Path

import pytest

import gemmweave as gw
from gemmweave.frontend.config.chain import ACTIVATIONS
from gemmweave.frontend.config.schema import LAYER_KEYS, VERSION
from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ON_GPU = 'device="cuda"'


def blocks(page, language):
    """Each is padded to its line in the page, so that a traceback points there."""
    text = page.read_text()
    found = (block for block in BLOCK.finditer(text) if block[1] == language)
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in found]


def undocumented(names):
    text = "\n".join(page.read_text() for page in PAGES)
    return [name for name in names if not re.search(rf"[`.]{name}\b", text)]


def runs():
    for page in PAGES:
        needs = {ON_GPU in code for code in blocks(page, "python")}
        if False in needs:
            yield pytest.param(page, False, id=page.name)
        if True in needs:
            yield pytest.param(page, True, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "gpu"), list(runs()))
def test_python_examples(page, gpu, tmp_path, monkeypatch):
    """A page's blocks share their names. They find examples/, and the page's first JSON block as config.json."""
    if gpu and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for config in blocks(page, "json")[:1]:
        Path("config.json").write_text(config)
    names = {"__name__": "example"}
    for code in blocks(page, "python"):
        if gpu or ON_GPU not in code:
            exec(compile(code, str(page), "exec"), names)


def test_the_tuning_page_shows_a_file_that_applies(plans_only, tuning_file):
    tuning_file.parent.mkdir(parents=True)
    tuning_file.write_text(blocks(ROOT / "docs" / "tuning.md", "json")[0])
    compiled = gw.fuse(lambda x, w: x @ w.T).compile(gw.Spec((300, 1024), "fp16"), gw.Spec((2048, 1024), "fp16"))
    assert "The plan was tuned" in compiled.explain()


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)$", path.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in (re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings), (
                f"{page.name}: {target}#{anchor}"
            )


@pytest.mark.parametrize("module", ["", ".compat.cublaslt", ".compat.paddle", ".torch"])
def test_the_manual_has_every_public_name(module):
    assert undocumented(import_module(f"gemmweave{module}").__all__) == []


def test_the_manual_has_every_public_attribute(plans_only):
    fused, square = gw.fuse(lambda x, w: x @ w.T), gw.Spec((8, 8), "fp16")
    assert undocumented(name for name in (*dir(fused), *dir(fused.compile(square, square))) if name[0] != "_") == []


def test_the_config_page_names_every_key_and_activation():
    text = (ROOT / "docs" / "config.md").read_text()
    assert f"format version {VERSION}" in text
    assert [word for word in (*LAYER_KEYS, *ACTIVATIONS) if not re.search(f"`{word}[`.]", text)] == []
