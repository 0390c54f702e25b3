"""Every entry of the table of ops is held against onnxruntime. One without an example fails."""

import itertools

import numpy as np
import pytest

from onnxpass import TensorType, dims, ops
from onnxpass.ops import Places, Trait, validity
from onnxpass.ops.table import TABLE
from op_examples import examples_of

PLACES = 3
# onnxruntime takes the process down on these, so no model can rely on it.
CRASHES_WHEN_EMPTY = {
    *("ConvTranspose", "Einsum", "FeatureVectorizer", "GRU", "InstanceNormalization", "LSTM"),
    *("MultiHeadAttention", "RNN", "RotaryEmbedding"),
}


@pytest.fixture(params=sorted(TABLE), ids=".".join)
def examples(request):
    found = examples_of(request.param)
    assert found, "each entry needs an example in op_examples.py that onnxruntime runs"
    return found


def tensors(results):
    return [result for result in results if isinstance(result, np.ndarray)]


def agree(a, b):
    if a.shape != b.shape or a.dtype.kind != "f":
        return np.array_equal(a, b)
    slack = 4e-3 if a.dtype == np.float16 else 2e-5
    return np.allclose(
        a, b, slack, slack * np.abs(a[np.isfinite(a)]).max(initial=1), equal_nan=True
    )


def replaced(operands, changes):
    return [changes.get(slot, array) for slot, array in enumerate(operands)]


def another(array, seed):
    """Other data of the same kind, which for indices and scales stays valid."""
    shuffled = np.random.default_rng(seed).permutation(array.ravel()).reshape(array.shape)
    return shuffled * array.dtype.type(0.75) if array.dtype.kind == "f" else shuffled


# Shapes


def at_other_sizes(example):
    """The operands, and the same with one size made 1 or 0 wherever it occurs, or in one of them."""
    yield example.operands
    data = {
        s: a for s, a in enumerate(example.operands) if a is not None and not example.is_setting(s)
    }
    sizes = sorted({size for array in data.values() for size in array.shape})
    for old, new, slots in itertools.product(sizes, (1, 0), dict.fromkeys([tuple(data), (0,)])):
        cuts = {
            s: data[s][(*(slice(new if n == old else None) for n in data[s].shape), ...)]
            for s in slots
            if s in data
        }
        if new or example.node.op_type not in CRASHES_WHEN_EMPTY:
            yield replaced(example.operands, cuts)


def test_inferred_shapes_are_those_of_the_run(examples):
    for example in examples:
        symbolic = [example.lifted(symbolic=True, constants=known) for known in (True, False)]
        for operands in at_other_sizes(example):
            concrete = example.lifted(operands)
            # onnxruntime lets some invalid nodes by, such as a Concat of misshapen empty tensors.
            if ops.fault(concrete) or (results := example.run(operands)) is None:
                continue
            sizes = {
                f"i{s}_{a}": n
                for s, array in enumerate(operands)
                for a, n in enumerate(np.shape(array))
            }
            for node in concrete, *symbolic:
                for value, result in zip(node.outputs, results, strict=True):
                    if isinstance(result, np.ndarray) and isinstance(value.type, TensorType):
                        where = example.name, sizes, value.type, result.shape
                        is_native = value.dtype and value.dtype.numpy.isbuiltin == 1
                        assert not is_native or value.dtype.numpy == result.dtype, where
                        assert value.rank in (None, result.ndim), where
                        for dim, size in zip(value.shape or (), result.shape, strict=False):
                            assert not dims.known_different(dims.evaluate(dim, sizes), size), where


def test_a_node_that_runs_has_no_fault_and_has_a_kernel(examples):
    for example in examples:
        node = example.lifted()
        assert ops.has_kernel(node), example.name
        # onnx's own inference refuses a few that run, such as a Gemm of a vector.
        assert ops.fault(node) == validity.schema_fault(node), example.name
        assert validity.size_fault(node) is None, example.name


# Axes


def rules_of(example):
    """The rule as it is given with known settings and sizes, and without them."""
    nodes = example.lifted(), example.lifted(symbolic=True), example.lifted(constants=False)
    rules = [rule for rule in map(ops.axis_rule, nodes) if rule]
    return [rule for place, rule in enumerate(rules) if rule not in rules[:place]]


def test_an_op_with_an_axis_rule_has_one_for_some_example(examples):
    assert TABLE[examples[0].key].axes is None or any(map(rules_of, examples))


def test_the_tensors_on_one_axis_have_one_size(examples):
    for example in examples:
        results = example.run()
        for axis in (axis for rule in rules_of(example) for axis in rule if not axis.resized):
            sizes = {results[slot].shape[place] for slot, place in axis.results.items()}
            for slot, place in axis.operands.items():
                size = example.operands[slot].shape[place]
                sizes |= {size} - ({1} if slot in axis.broadcasts else set())
            assert len(sizes) <= 1, (example.name, axis)


def test_independent_places_give_the_same_one_at_a_time(examples):
    for example in examples:
        if ops.has(example.lifted(), Trait.RANDOM):
            continue
        for axis in (
            a for rule in rules_of(example) for a in rule if a.places is Places.INDEPENDENT
        ):
            assert not axis.resized
            (check_by_reordering if axis.stated else check_by_running_apart)(example, axis)


def check_by_running_apart(example, axis):
    """Three different places run together as they do alone, also beside operands that broadcast."""
    for kept in dict.fromkeys([frozenset(), *(frozenset([slot]) for slot in axis.broadcasts)]):
        if not (spread := axis.operands.keys() - kept):
            continue
        parts = []
        for place in range(PLACES):
            picked = {}
            for slot, own in axis.operands.items():
                array = example.operands[slot]
                array = (
                    np.take(array, [place if slot in spread else 0], own, mode="wrap")
                    if array.shape[own]
                    else None
                )
                picked[slot] = (
                    another(array, place)
                    if slot == 0 and slot in spread and array is not None
                    else array
                )
            parts.append(replaced(example.operands, picked))
        if any(parts[0][slot] is None for slot in axis.operands):
            return
        joined = {s: np.concatenate([part[s] for part in parts], axis.operands[s]) for s in spread}
        whole, alone = example.run(replaced(parts[0], joined)), list(map(example.run, parts))
        where = example.name, axis, kept
        assert None not in alone, where
        if whole is None:  # The runtime may refuse a form of broadcasting, which misleads nobody.
            assert axis.broadcasts, where
            continue
        for slot, own in axis.results.items():
            assert agree(whole[slot], np.concatenate([results[slot] for results in alone], own)), (
                where
            )


def check_by_reordering(example, axis):
    """A setting holds the size, so the places can only be moved about."""
    moved = {slot: np.roll(example.operands[slot], 1, own) for slot, own in axis.operands.items()}
    before, after = example.run(), example.run(replaced(example.operands, moved))
    for slot, own in axis.results.items():
        assert agree(np.roll(before[slot], 1, own), after[slot]), (example.name, axis)


# Traits


def having(examples, trait):
    return [example for example in examples if ops.has(example.lifted(), trait)]


def test_each_trait_holds_for_some_example(examples):
    for trait in TABLE[examples[0].key].traits:
        assert having(examples, trait), trait


def test_just_the_random_ops_vary(examples):
    varies = [e for e in examples if not all(map(agree, tensors(e.run()), tensors(e.run())))]
    random = having(examples, Trait.RANDOM)
    assert {e.name for e in varies} <= {e.name for e in random}
    assert bool(varies) == bool(random)


def test_elementwise_ops_have_only_independent_axes(examples):
    for example in having(examples, Trait.ELEMENTWISE):
        node, [result] = example.lifted(), example.run()
        data = [example.operands[slot] for slot in ops.data_slots(node)]
        assert result.shape == np.broadcast_shapes(*(array.shape for array in data))
        assert all(np.size(array) == 1 for array in example.operands[len(data) :])
        assert [axis.places for axis in ops.axis_rule(node)] == [Places.INDEPENDENT] * result.ndim
        assert not ops.has(node, Trait.UNARY) or len(data) == 1
        assert not ops.has(node, Trait.COMPARING) or (result.dtype, len(data)) == (bool, 2)


def test_commutative_ops_take_their_operands_in_any_order(examples):
    for example in having(examples, Trait.COMMUTATIVE):
        assert agree(example.run()[0], example.run(example.operands[::-1])[0])


def test_moving_ops_only_copy(examples):
    for example in having(examples, Trait.MOVING):
        node, results = example.lifted(), example.run()
        data = np.concatenate([example.operands[slot].ravel() for slot in ops.data_slots(node)])
        assert all(
            set(result.ravel().tolist()) <= set(data.tolist()) for result in tensors(results)
        )
        assert not ops.has(node, Trait.RESHAPING) or agree(results[0].ravel(), data)


def test_reducing_and_softmax_ops_mix_the_axes_that_they_name(examples):
    for example in having(examples, Trait.REDUCING | Trait.SOFTMAX):
        node, x = example.lifted(), example.operands[0]
        axes = [node.get("axis")] if ops.has(node, Trait.SOFTMAX) else node.get("axes") or ()
        assert all(
            ops.axis_rule(node).of_operand(0, a % x.ndim).places is Places.MIXED for a in axes
        )
        assert ops.has(node, Trait.REDUCING) or example.run()[0].shape == x.shape


def float_slots(example):
    slots = (s for s, a in enumerate(example.operands) if a is not None and a.dtype in ("f4", "f8"))
    return [
        slot for slot in slots if not example.is_setting(slot) or example.node.op_type == "Range"
    ]


def data_slots(example):
    """The float operands, without those that only scale the others, such as a variance."""
    return [slot for slot in float_slots(example) if slot < 2]


def round_operands(example, moved):
    """Operands made of whole numbers, halves and zeros, where steps and singularities lie."""
    slots = float_slots(example)
    for step in 1, 0.5, 0.05:
        yield replaced(
            example.operands,
            {s: np.asarray(np.round(example.operands[s] / step) * step) for s in slots},
        )
    ones = replaced(example.operands, {s: np.ones_like(example.operands[s]) for s in slots})
    for others in [example.operands] if moved == data_slots(example) else [example.operands, ones]:
        for slot, number in itertools.product(moved, (0, 1, 0.5, 1.5)):
            yield replaced(others, {slot: np.full_like(others[slot], number)})


def jumps(example, slots):
    """Whether moving these floats by a few rounding steps can move a result a thousand times as far."""
    for operands in round_operands(example, slots):
        before = example.run(operands)
        for slot, sign in itertools.product(slots if before else (), (1, -1)):
            array = operands[slot]
            steps = sign * 5e-7 * np.linspace(1, 0.3, array.size).reshape(array.shape)
            shift = steps * np.clip(np.nan_to_num(np.abs(array)), 1, 100)
            after = example.run(replaced(operands, {slot: np.asarray(array + shift, array.dtype)}))
            for a, b in zip(tensors(before), tensors(after or before), strict=True):
                if a.shape != b.shape or (a.dtype.kind != "f" and not np.array_equal(a, b)):
                    return True
                if a.dtype.kind == "f" and a.itemsize > 2:
                    limit = 5e-4 * np.abs(a[np.isfinite(a)]).max(initial=1)
                    if not np.allclose(a, b, 0, limit, equal_nan=True):
                        return True
    return False


def test_just_the_steps_and_singular_ops_jump(examples):
    steady = [e for e in examples if not ops.has(e.lifted(), Trait.RANDOM)]
    steep = having(steady, Trait.STEP | Trait.SINGULAR)
    smooth = [e for e in steady if all(e is not other for other in steep)]
    assert not (names := [e.name for e in smooth[:12] if jumps(e, data_slots(e))]), names
    assert not steep or any(jumps(e, float_slots(e)) for e in steep)


def test_masking_ops_can_ignore_an_operand(examples):
    def ignores(example):
        slots = float_slots(example)
        for slot, number, other in itertools.product(slots, (-200, 200), (None, 0)):
            operands = replaced(
                example.operands,
                {s: np.zeros_like(example.operands[s]) for s in slots if other == 0},
            )
            if example.operands[0].dtype == bool:
                operands[0] = np.zeros_like(operands[0])
            values = number * (1 + np.arange(operands[slot].size)).reshape(operands[slot].shape)
            near, far = (
                example.run(
                    replaced(operands, {slot: np.asarray(values * k, operands[slot].dtype)})
                )
                for k in (1, 2)
            )
            if near and np.allclose(near[0], far[0], 0, 1e-6):
                return True
        return False

    masking = having(examples, Trait.MASKING)
    assert not masking or any(map(ignores, masking))


def test_just_the_data_dependent_ops_change_their_sizes_with_the_data(examples):
    def changes(example):
        slots = [
            s
            for s, a in enumerate(example.operands)
            if a is not None and (a.dtype == bool or not example.is_setting(s))
        ]
        runs = [
            example.run(replaced(example.operands, {s: np.zeros_like(example.operands[s])}))
            for s in slots
            if example.operands[s].dtype.kind in "fb"
        ]
        return (
            len({str(list(map(np.shape, tensors(run)))) for run in [example.run(), *runs] if run})
            > 1
        )

    assert any(map(changes, examples)) == bool(having(examples, Trait.DATA_DEPENDENT))
