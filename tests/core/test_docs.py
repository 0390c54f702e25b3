import re
import runpy

import pytest

import onnxpass
from documents import ROOT, python_blocks
from networks import cnn

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def test_the_pass_reference_is_current(capsys):
    runpy.run_path(str(ROOT / "docs/generate_pass_reference.py"), run_name="__main__")
    assert capsys.readouterr().out == read("docs/passes.md"), "run `make docs`"


def test_the_page_on_writing_a_pass_is_a_plugin_whose_checks_hold(tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text("\n".join(python_blocks("docs/writing-a-pass.md").values()))
    registry = onnxpass.Registry()
    registry.add_file(plugin)
    assert list(registry) == ["fuse_subtraction", "negate_outputs", "square_by_product"]


@pytest.mark.parametrize("page", ["README.md", "docs/pipelines.md", "docs/inspecting.md"])
def test_examples_end_verified(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnxpass.save(cnn(), "cnn.onnx")
    [code], scope = python_blocks(page).values(), {}
    exec(code, scope)
    assert scope["result"].verdict.status == "verified"


@pytest.mark.parametrize("page", ["docs/editing.md", "docs/dynamic-shapes.md"])
def test_calls_in_tables_are_valid_pipeline_text(page):
    calls = re.findall(r"`([a-z_]+\(.*?\))`", read(page))
    assert calls
    for call in calls:
        assert [item.pass_name for item in onnxpass.parse_pipeline(call)] == [call.split("(")[0]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", read(page)):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)$", read(page.parent / target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
