import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import onnxpass
from commands import cli
from onnxpass.testing import parse_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
MODEL = """g (float[N] a, float[N] b) => (float[N] y, float[N] z) {
  n = Neg(b)  y = Add(a, n)  dead = Exp(a)  z = Tanh(a) }"""
PLUGIN = '''
from collections.abc import Mapping
from dataclasses import dataclass, field
import onnxpass

@dataclass(frozen=True)
class ShowOptions(onnxpass.Pass):
    """Note the options, 100% of them."""

    names: tuple[str, ...] = ()
    """Some names, at 5% each."""
    shapes: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)
    rate: float | None = None
    loud: bool = True

    def run(self, model, context):
        context.note(str(self))

@dataclass(frozen=True)
class Sabotage(onnxpass.Pass):
    def run(self, model, context):
        model.value("n").replace_uses(model.value("b"))
'''


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnxpass.save(parse_model(MODEL), "m.onnx")
    Path("mine.py").write_text(PLUGIN)
    yield
    onnxpass.registry.cache_clear()


def test_a_pass_is_a_subcommand_that_says_what_changed(capsys):
    status, out, err = cli(capsys, "prune-outputs m.onnx -o o.onnx --keep z")
    assert (status, err) == (0, "")
    assert "output y: removed" in out
    assert "nodes: 4 -> 1" in out
    assert out.splitlines()[-1].startswith("verified")
    assert [output.name for output in onnxpass.load("o.onnx").graph.outputs] == ["z"]


def test_a_pipeline_file_may_have_a_bom_and_crlf(capsys):
    Path("p.txt").write_bytes(
        b'\xef\xbb\xbf# tidy\r\neliminate_dead_nodes\r\nprune_outputs(drop=["z"]),\r\n'
    )
    status, out, _ = cli(capsys, "run m.onnx -o o.onnx -p @p.txt --json")
    result = json.loads(out)
    assert (status, result["format_version"], result["verdict"]["status"]) == (0, 1, "verified")
    assert result["after"]["ops"] == {"Add": 1, "Neg": 1}


def test_print_after_change_shows_only_passes_that_changed(capsys):
    pipeline = "eliminate_dead_nodes, eliminate_dead_nodes"
    _, _, err = cli(capsys, "run m.onnx -o o.onnx --print-after-change -p", pipeline)
    assert err.count("# after eliminate_dead_nodes") == 1
    assert "Tanh" in err
    assert "Exp" not in err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "name a command"),
        ("optimise m.onnx -o o.onnx", "Did you mean 'optimize'"),
        ("optimize m.onnx", "-o/--out"),
        ("optimize m.onnx -o o.onnx --no-verfy", "Did you mean '--no-verify'"),
        ("optimize m.onnx -o o.onnx --target onxruntime", "Did you mean 'onnxruntime'"),
        ("optimize m.onnx -o o.onnx --opset new", "expected int"),
        ("optimize absent.onnx -o o.onnx", "No such file"),
        ("optimize . -o o.onnx", "Is a directory"),
        ("optimize m.onnx -o nowhere/o.onnx", "no folder nowhere"),
        ("optimize m.onnx -o .", "it is a folder"),
        ("optimize m.onnx -o o.onnx --feeds m.onnx", "not an .npz file"),
        ("optimize m.onnx -o o.onnx --custom-ops absent.so", "cannot load the custom ops"),
        ("optimize m.onnx -o o.onnx --plugin absent.py", "absent.py"),
        ("prune-outputs m.onnx -o o.onnx --keep yy", "Did you mean 'y'"),
        ("run m.onnx -o o.onnx -p @absent", "cannot read the pipeline"),
    ],
)
def test_wrong_usage_gets_one_line_and_status_2(capsys, line, cause):
    status, out, err = cli(capsys, line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert not Path("o.onnx").exists()


def test_failed_verification_leaves_the_output_as_it_was(capsys):
    Path("o.onnx").write_text("earlier")
    status, _, err = cli(capsys, "sabotage m.onnx -o o.onnx --plugin mine.py")
    assert (status, Path("o.onnx").read_text()) == (1, "earlier")
    assert "The cause is the pass sabotage" in err


def test_flags_become_typed_options(capsys):
    flags = "--names 12 --names a=b,c --shapes x=1,seq --shapes y:0=[2] --rate 3 --no-loud"
    _, out, _ = cli(capsys, f"--plugin mine.py show-options m.onnx -o o.onnx {flags}")
    shown = 'show_options(names=["12", "a=b,c"], shapes={"x": [1, "seq"], "y:0": [2]}, rate=3.0, loud=False)'
    assert shown in out


def test_a_plugins_pass_has_help(capsys):
    status, out, _ = cli(capsys, "show-options --help --plugin mine.py")
    assert status == 0
    assert "Note the options, 100% of them." in out
    assert "Some names, at 5% each." in out


def test_every_pass_has_help_and_documented_options(capsys):
    for entry in json.loads(cli(capsys, "passes --json")[1])["passes"]:
        assert cli(capsys, f"{entry['name']} --help")[0] == 0
        assert not entry["doc"].startswith(f"{onnxpass.registry()[entry['name']].__name__}(")
        assert all(option["doc"] for option in entry["options"]), entry["name"]


@pytest.mark.parametrize("code", ["import not_installed", "def (", "raise SystemExit", "x = 1"])
def test_a_broken_plugin_is_named_and_does_not_stop_the_tool(capsys, code):
    Path("broken.py").write_text(code)
    status, _, err = cli(capsys, "optimize m.onnx -o o.onnx --plugin broken.py")
    assert status == 0
    assert err.startswith("warning: the plugin broken.py is left out")


@pytest.mark.parametrize("name", ["PruneOutputs", "Info", "Repeat"])
def test_a_name_clash_is_an_error(capsys, name):
    Path("clash.py").write_text(PLUGIN.replace("Sabotage", name))
    status, _, err = cli(capsys, "passes --plugin clash.py")
    assert status == 2
    assert "clash" in err


def test_text_from_a_model_stays_text(capsys):
    model = onnxpass.load("m.onnx")
    model.graph.set_outputs(
        [*model.graph.outputs, onnxpass.Output("[red]\x1b[2J", model.value("n"))]
    )
    onnxpass.save(model, "m.onnx")
    _, out, _ = cli(capsys, "prune-outputs m.onnx -o o.onnx --keep z")
    assert r"output [red]\x1b[2J: removed" in out


def python(*words, **environment):
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | environment, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_a_name_that_the_terminal_cannot_show_is_escaped(capsys):
    cli(capsys, "rename m.onnx -o o.onnx --names y=输出")
    assert r"\u8f93\u51fa" in python("-m", "onnxpass", "info", "o.onnx", PYTHONIOENCODING="ascii")


def test_help_imports_neither_onnx_nor_a_pass():
    code = "import sys, onnxpass.cli; onnxpass.cli.main(['--help']); print(*sys.modules)"
    words = python("-c", code).split()
    assert "optimize" in words
    assert {"onnx", "numpy", "onnxpass_passes"}.isdisjoint(words)


def test_the_example_plugin_installs_and_works(tmp_path):
    site = tmp_path / "site"
    python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        EXAMPLE,
    )
    broken = site / "broken-1.dist-info"
    broken.mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text("[onnxpass.passes]\nfaulty = not_installed\n")
    path = os.pathsep.join([str(site), *sys.path])
    out = python("-m", "onnxpass", "fuse-subtraction", "m.onnx", "-o", "o.onnx", PYTHONPATH=path)
    assert "subtract_instead 1" in out
    assert "warning: the plugin faulty (not_installed) is left out" in out
    assert "5 passed" in python(
        "-m", "pytest", "-p", "no:cacheprovider", EXAMPLE / "tests", PYTHONPATH=path
    )


def test_passes_are_listed_by_job(capsys):
    jobs = {p["name"]: p["job"] for p in json.loads(cli(capsys, "passes --json")[1])["passes"]}
    assert jobs["set_shape"] == jobs["unfreeze"] != jobs["rename"]
    assert "Plugins" not in jobs.values()
    assert cli(capsys, "passes")[1].startswith(f"{jobs['optimize']}\n  optimize ")
