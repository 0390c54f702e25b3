"""The clock is replaced, so that these do not depend on the machine."""

import pytest

import onnxpass
from networks import encoder
from onnxpass_passes.speed.referee import Gain, Referee


def tuned(monkeypatch, judge, pipeline='optimize(target="onnxruntime")'):
    def race(self, old, new):
        return Gain(judge(ops(new) - ops(old)))

    def ops(runner):
        return {node.op_type for node in runner._snapshot.proto.graph.node}

    monkeypatch.setattr(Referee, "race", race)
    model = encoder("first")
    return model, onnxpass.run(model, pipeline, require_verified=True)


def test_a_winner_is_kept_and_the_choice_can_be_replayed(monkeypatch):
    model, result = tuned(
        monkeypatch, lambda added: (1.0, 1.5) if "NonZero" in added else (1.0, 1.0)
    )
    assert "NonZero" in model.op_counts()
    assert "com.microsoft.MultiHeadAttention" not in model.op_counts()
    replayed = encoder("first")
    onnxpass.run(replayed, result.notes[-1].removeprefix("chosen pipeline: "))
    assert replayed.to_proto() == model.to_proto()


def test_a_rewrite_that_slows_any_feeds_is_rejected(monkeypatch):
    model, _ = tuned(monkeypatch, lambda added: (0.9, 2.0) if "NonZero" in added else (1.0, 1.0))
    assert "NonZero" not in model.op_counts()


def test_even_a_default_goes_if_it_is_slower(monkeypatch):
    model, _ = tuned(
        monkeypatch, lambda added: (0.8, 0.8) if "LayerNormalization" in added else (1.0, 1.0)
    )
    assert "LayerNormalization" not in model.op_counts()


def test_the_budget_ends_the_search(monkeypatch):
    with pytest.warns(onnxpass.OnnxpassWarning, match="time budget"):
        model, _ = tuned(monkeypatch, lambda added: (2.0, 2.0), "tune(budget=0)")
    assert "NonZero" not in model.op_counts()
