import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxpass import Pass, Registry, Repeat, UsageError, parse_pipeline


@dataclass(frozen=True)
class Probe(Pass):
    shapes: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)
    scale: float = 1.0
    mode: Literal["fast", "exact"] = "fast"
    on: bool = False

    def run(self, model, context):
        pass


PASSES = Registry()
PASSES.add(Probe)


def parse(text):
    return parse_pipeline(text, PASSES)


def test_commas_new_lines_and_comments_separate_passes():
    text = """# first
        probe(shapes={"/a#b:0": [1, "n"]},
              scale=2),  # second
          repeat(probe, probe(on=True), limit=3)
        probe"""
    assert parse(text) == [
        Probe(shapes={"/a#b:0": (1, "n")}, scale=2.0),
        Repeat((Probe(), Probe(on=True)), limit=3),
        Probe(),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prob", "Did you mean 'probe'"),
        ("probe(scal=1)", "Did you mean 'scale'"),
        ("probe(mode='exakt')", "Did you mean 'exact'"),
        ("probe(scale='big')", "expected float"),
        ("probe(scale=True)", "expected float"),
        ("probe(mode=fast)", "Text needs quotes"),
        ("probe(2)", "with its option's name"),
        ("probe(shapes={'a': [1], 'a': [2]})", "key twice"),
        ("pro-be", "underscores"),
        ("probe(", "never closed"),
        ("# nothing", "names no pass"),
        ("import os", "is not a pass"),
        ("repeat()", "needs passes"),
        ("repeat(" * 500 + ")" * 500, "cannot read"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(UsageError, match=message):
        parse(text)


def test_no_code_runs(tmp_path):
    call = f"open({str(tmp_path / 'mark')!r}, 'w')"
    for text in call, f"probe(scale={call})", f"probe(**{call})", f"probe(mode=f'{{{call}}}')":
        with pytest.raises(UsageError):
            parse(text)
    assert not list(tmp_path.iterdir())


WORDS = [
    "probe",
    "repeat",
    "scale=",
    "shapes=",
    "mode=",
    "limit=",
    "1",
    "1e999",
    "9" * 400,
    "1j",
    "None",
    "'a'",
    "b''",
    "...",
]
fragments = st.lists(st.sampled_from([*WORDS, *"()[]{},:*-+.#\n\r\0 '\\"]), max_size=16).map(
    "".join
)


@settings(max_examples=500)
@given(st.one_of(st.text(), fragments, fragments.map("probe({})".format)))
def test_any_text_gives_passes_or_a_clear_error(text):
    with contextlib.suppress(UsageError):
        assert all(isinstance(item, Pass) for item in parse(text))


@given(
    st.builds(
        Probe,
        st.dictionaries(st.text(), st.lists(st.integers() | st.text()).map(tuple)),
        st.floats(allow_nan=False),
    )
)
def test_a_pass_prints_as_text_that_makes_it_again(item):
    assert parse(str(Repeat((item,)))) == [Repeat((item,))]
