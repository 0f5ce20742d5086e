"""The rules of docs/architecture.md that the import linter's layers cannot express."""

import ast
import graphlib
import re

import grimp
import pytest

from gemmweave.kernels.families import FAMILIES
from gemmweave.runtime.nvrtc import INCLUDE
from tests.support import ROOT

SOURCE = ROOT / "src" / "gemmweave"
NAMES = [family.name for family in FAMILIES]
IMPORTS = grimp.build_graph("gemmweave", cache_dir=None)
MODULES = IMPORTS.modules


def test_no_imports_form_a_cycle():
    graphlib.TopologicalSorter({each: IMPORTS.find_modules_directly_imported_by(each) for each in MODULES}).prepare()
    includes = {
        path.relative_to(INCLUDE).as_posix(): re.findall(r"#include <(.*)>", path.read_text())
        for path in INCLUDE.rglob("*.cuh")
    }
    order = list(graphlib.TopologicalSorter(includes).static_order())
    assert order.index("pipeline/ring.cuh") < order.index("gemm/kernel.cuh")


@pytest.mark.parametrize("name", NAMES)
def test_only_the_list_of_families_imports_a_family(name):
    inside = {each for each in MODULES if f"{each}.".startswith(f"gemmweave.kernels.{name}.")}
    importers = {importer for each in inside for importer in IMPORTS.find_modules_that_directly_import(each)}
    assert importers - inside == {"gemmweave.kernels.families"}
    includers = (path for path in INCLUDE.rglob("*.cuh") if f"#include <{name}/" in path.read_text())
    assert {path.parent.name for path in includers} <= {name}


def asks_for_a_family(source):
    """Whether it compares something with a family's name, or looks for a member that only some plans have."""
    compared = (
        each for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Compare) for each in ast.walk(node)
    )
    by_name = any(isinstance(each, ast.Constant) and each.value in NAMES for each in compared)
    return by_name or bool(re.search(r"(isinstance|getattr|hasattr|type)\((plan|kernel|each\.plan)\b", source))


def test_no_code_outside_a_family_asks_which_one_it_has():
    assert asks_for_a_family("if family.name in ('gemm', 'other'): pass") and asks_for_a_family("hasattr(plan, 'x')")
    outside = (path for path in SOURCE.rglob("*.py") if path.parent.name not in NAMES)
    assert [path.name for path in outside if asks_for_a_family(path.read_text())] == ["families.py"]


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_only_its_own_folder_imports_a_framework(name):
    imports = grimp.build_graph("gemmweave", include_external_packages=True, cache_dir=None)
    assert {each.split(".")[1] for each in imports.find_modules_that_directly_import(name)} == {name}


def test_tests_mirror_the_source_and_never_import_each_other():
    folders = {path.parent.name for path in (ROOT / "tests").glob("*/test_*.py")}
    assert folders <= {path.name for path in SOURCE.iterdir()}
    imports = re.compile(r"^\s*(from|import) [\w.]*\btest_", re.MULTILINE)
    assert [path.name for path in (ROOT / "tests").rglob("*.py") if imports.search(path.read_text())] == []
