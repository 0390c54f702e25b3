"""The tuner's choices. Its measurements are replaced, so these do not depend on the machine."""

import itertools
import time
from dataclasses import dataclass

import numpy as np
import pytest

import onnxpass
from networks import encoder, tokens
from onnxpass import (
    Builder,
    Pass,
    Registry,
    RulePass,
    Runner,
    Runtime,
    op,
    remove_if_unused,
    rule,
    variables,
)
from onnxpass_passes.common import racing, tuning
from onnxpass_passes.common.racing import Gain, Racer
from rule_cases import build


def op_types(runner):
    return {node.op_type for node in runner._snapshot.proto.graph.node}


def tuned(monkeypatch, ratios, pipeline='optimize(target="onnxruntime")', model=None, **options):
    """`ratios` gives the speed-ups from the op types that a rewrite adds."""

    def race(self, old, new, for_win=True, patience=1):
        found = ratios(op_types(new) - op_types(old))
        return Gain(found, (0.0,) * len(found))

    monkeypatch.setattr(Racer, "race", race)
    model = model or encoder("first")
    return model, onnxpass.run(model, pipeline, verify=False, **options)


def only(op_type, ratios):
    return lambda added: ratios if op_type in added else (1.0,) * len(ratios)


def test_a_winner_is_kept_and_the_choice_can_be_replayed(monkeypatch):
    model, result = tuned(monkeypatch, only("NonZero", (1.0, 1.5)))
    assert "NonZero" in model.op_counts()
    assert "com.microsoft.MultiHeadAttention" not in model.op_counts()
    replayed = encoder("first")
    (text,) = (note for note in result.notes if note.startswith("chosen pipeline: "))
    onnxpass.run(replayed, text.removeprefix("chosen pipeline: "), require_verified=True)
    assert replayed.to_proto() == model.to_proto()


def test_a_rewrite_that_slows_any_feeds_is_rejected(monkeypatch):
    model, _ = tuned(monkeypatch, only("NonZero", (0.9, 2.0)))
    assert "NonZero" not in model.op_counts()


def test_even_a_default_goes_if_it_is_slower(monkeypatch):
    model, result = tuned(monkeypatch, only("LayerNormalization", (0.8, 0.8)))
    assert "LayerNormalization" not in model.op_counts()
    assert any(note.startswith("rejected repeat") for note in result.notes)


def test_the_budget_ends_the_search(monkeypatch):
    with pytest.warns(onnxpass.OnnxpassWarning, match="time budget"):
        model, _ = tuned(monkeypatch, lambda added: (2.0, 2.0), "tune(budget=0)")
    assert "NonZero" not in model.op_counts()


@dataclass(frozen=True)
class RoughTanh(Pass):
    """A plugin's candidate, which is wrong by 1%."""

    tuned_for = ("onnxruntime",)

    def run(self, model, context):
        for node in [node for node in model.walk() if node.is_op("Tanh")]:
            b = Builder(model)
            node.output.replace_uses(b.Mul(b.Tanh(node.operands[0]), 1.01))
            remove_if_unused([node.output])


@pytest.fixture
def with_plugin(monkeypatch):
    """Tunes Abs(x) beside Tanh(x), of which the Tanh takes a given share of the time."""
    passes = Registry()
    passes.add(RoughTanh)
    monkeypatch.setattr(tuning, "registry", lambda: passes)

    def tune(share=0.5, **options):
        model = build("float[N,4] x", "z = Abs(x) y = Tanh(x)")
        for node in model.walk():
            node.name = node.op_type.lower()
        profile = {"abs": 1 - share, "tanh": share}
        monkeypatch.setattr(Runner, "profile", lambda self, feeds: [profile] * len(feeds))
        return tuned(monkeypatch, only("Mul", (2.0, 2.0)), "tune", model, **options)

    return tune


def test_a_plugins_candidate_is_judged_by_the_users_tolerance(with_plugin):
    assert "Mul" in with_plugin(rtol=0.05)[0].op_counts()
    with pytest.warns(onnxpass.OnnxpassWarning, match="rough_tanh was dropped"):
        assert "Mul" not in with_plugin()[0].op_counts()


@rule(op.Tanh(*variables("x")), approximates=True)
def clip_for_tanh(b, x):
    return b.Clip(x, -1.0, 1.0)


@dataclass(frozen=True)
class ClipForTanh(RulePass):
    """A plugin's candidate that says that it approximates."""

    tuned_for = ("onnxruntime",)
    rules = (clip_for_tanh,)


@pytest.mark.filterwarnings("ignore:clip_for_tanh was dropped")
@pytest.mark.parametrize(("max_error", "is_kept"), [(None, False), (0.01, False), (0.9, True)])
def test_a_candidate_that_approximates_is_held_to_the_budget(monkeypatch, max_error, is_kept):
    passes = Registry()
    passes.add(ClipForTanh)
    monkeypatch.setattr(tuning, "registry", lambda: passes)
    model = build("float[N,64] x", "y = Tanh(x)")
    tuned(monkeypatch, only("Clip", (2.0, 2.0)), "tune", model, max_error=max_error)
    assert ("Clip" in model.op_counts()) == is_kept


def test_what_the_profile_shows_cannot_pay_is_not_timed(with_plugin):
    model, result = with_plugin(share=0.005, rtol=0.05)
    assert "Mul" not in model.op_counts()
    assert "skipped rough_tanh: its nodes take 0.5% of the time" in result.notes


@pytest.mark.parametrize(
    ("pipeline", "given", "used"), [("tune", None, 1), ("tune", 2, 2), ("tune(threads=3)", 2, 3)]
)
def test_the_threads_are_the_users(monkeypatch, pipeline, given, used):
    seen = set()

    def race(self, old, new, for_win=True, patience=1):
        seen.update([old.runtime.threads, new.runtime.threads])
        return Gain.none(2)

    monkeypatch.setattr(Racer, "race", race)
    model = build("float[N,4] x", "a = Identity(x) y = Tanh(a)")
    onnxpass.run(model, pipeline, verify=False, **({"threads": given} if given else {}))
    assert seen == {used}


def test_of_many_feeds_a_few_sizes_are_timed():
    given = [tokens([[1] * length]) for length in (5, 2, 9, 3, 4, 7, 6)]
    chosen = onnxpass.timing_feeds(Runner(encoder()), given, most=3)
    assert [feeds["ids"].size for feeds in chosen] == [2, 5, 9]


class Pretend:
    """Stands for a model that takes a known time on each set of feeds."""

    runtime = Runtime(threads=1)

    def __init__(self, *seconds):
        self.seconds = seconds

    def run(self, feeds):
        pass


def races(monkeypatch, speed_ups, noise, count, patience=1):
    """The gains of `count` races, with outliers among the noise, and the rounds that each took."""
    rng, rounds = np.random.default_rng(0), itertools.count()

    def time_sessions(sessions, feeds, seconds, clock, warm):
        next(rounds)
        return [[s.seconds[feeds[0]["set"]] * np.exp(noise * rng.standard_t(5))] for s in sessions]

    monkeypatch.setattr(racing, "time_sessions", time_sessions)
    old, new = Pretend(0.03, 0.2), Pretend(0.03 / speed_ups[0], 0.2 / speed_ups[1])
    gains = []
    for _ in range(count // 5):
        racer = Racer([{"set": 0}, {"set": 1}])
        gains += [racer.race(old, new, patience=patience) for _ in range(5)]
    return gains, next(rounds) / count


@pytest.mark.parametrize("noise", [0.005, 0.02, 0.1])
def test_noise_wins_next_to_no_race(monkeypatch, noise):
    gains, _ = races(monkeypatch, (1, 1), noise, 300)
    assert sum(gain.is_win for gain in gains) <= 3


@pytest.mark.parametrize(
    ("speed_ups", "noise"), [((1.04, 1.04), 0.01), ((1, 1.3), 0.02), ((1.4, 1.4), 0.1)]
)
def test_a_real_gain_wins_in_few_rounds(monkeypatch, speed_ups, noise):
    gains, rounds = races(monkeypatch, speed_ups, noise, 100)
    assert sum(gain.is_win for gain in gains) >= 92
    assert rounds < 10


def test_patience_finds_a_gain_in_much_noise_and_invents_none(monkeypatch):
    hasty, patient, tied = (
        sum(gain.is_win for gain in races(monkeypatch, (speed_up,) * 2, 0.1, 100, patience)[0])
        for speed_up, patience in ((1.1, 1), (1.1, 4), (1, 4))
    )
    assert hasty + 20 < patient
    assert tied <= 2


def test_a_race_needs_no_fine_cpu_clock(monkeypatch):
    """Time passes only in runs, of 2 ms and 1 ms, and in readings of a clock."""
    now = [0.0]

    def read(tick):
        now[0] += 1e-6
        return now[0] // tick * tick

    class Session(Pretend):
        def run(self, *arguments):
            now[0] += self.seconds[0]

    ticks = {"thread_time": 0.0156, "perf_counter": 1e-7, "monotonic": 1e-7}
    for name, tick in ticks.items():
        monkeypatch.setattr(time, name, lambda tick=tick: read(tick))
    gain = Racer([{}]).race(Session(0.002), Session(0.001))
    assert gain.is_win
    assert gain.mean == pytest.approx(2, rel=0.02)
