import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

import networks
import onnxpass
from commands import cli

MARKUP = '<img src=x onerror="document.title=1"></svg><script>document.title=2</script>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(capsys):
    model = networks.encoder()
    onnxpass.run(model, onnxpass.registry().create("rename", names={"ids": MARKUP}))
    for node in model.walk():
        node.output.name += MARKUP
    onnxpass.save(model, "m.onnx")
    status, out, _ = cli(capsys, "optimize m.onnx -o o.onnx --bench --report r.html")
    assert (status, "p95" in out) == (0, True)
    return Path("r.html").absolute()


def assert_whole_and_inert(page):
    assert all(
        part in page.text
        for part in ("verified", "Latency", "LayerNormalization", "simplify", MARKUP)
    )
    assert page.tags.count("svg") >= 3
    assert {"script", "img", "link", "iframe"}.isdisjoint(page.tags)
    assert {"src", "href", "onerror"}.isdisjoint(page.attributes)


def test_the_report_holds_the_run_and_loads_nothing(report):
    assert_whole_and_inert(Page(report.read_text(encoding="utf-8")))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Debian's chromium package")
def test_a_browser_sees_the_same(report, tmp_path):
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        report.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>m.onnx to o.onnx</title>" in dom
    assert_whole_and_inert(Page(dom))


def test_bench_writes_a_chart(capsys):
    assert cli(capsys, "bench cnn.onnx cnn.onnx --seconds 0.1 --report r.html")[0] == 0
    page = Page(Path("r.html").read_text(encoding="utf-8"))
    assert "median" in page.text
    assert page.tags.count("rect") > 50


def test_a_report_never_replaces_a_model(capsys):
    status, _, err = cli(capsys, "optimize cnn.onnx -o o.onnx --report cnn.onnx")
    assert (status, "would overwrite" in err, onnxpass.check("cnn.onnx")) == (2, True, [])
