"""unfreeze, set_shape and pad_dynamic are right or refuse, with verification off.

A batch is judged by the frozen model, row by row. A length is judged by the same graph with that
length dynamic, or built at the other size.
"""

import random
import re
import warnings

import numpy as np
import onnx

import onnxpass
from generated_checks import accepted_runs, assert_close, check_seeds, session, transformed
from hard_inputs import hard_array
from random_graphs import random_feeds, random_model
from sized_graphs import sized_model

FROZEN = 13
"""No weight of a random graph has an axis of this size, so none can be taken for the length."""


def graph_of(seed, **sizes):
    try:
        return random_model(random.Random(seed), sizes=sizes)
    except onnxpass.InvalidModelError:
        return None


def dims_of(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def fixed(proto, name, size):
    """A copy whose inputs have `size` for a dim, and by input the axes that had it."""
    result, axes = type(proto)(), {}
    result.CopyFrom(proto)
    for value in result.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_param == name:
                dim.dim_value = size
                axes.setdefault(value.name, {})[axis] = name
    return result, axes


def told(proto, pipeline):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return onnxpass.run(onnxpass.load(proto), pipeline, verify=False)


def stated_sizes(proto, pipeline):
    """For each length, whether the notes of a pipeline say that it may have a size."""
    notes = told(proto, pipeline).notes

    def allows(name, size):
        [note] = [note for note in notes if note.startswith(f"{name} m")]

        def number(pattern, default):
            found = re.search(pattern, note)
            return int(found[1]) if found else default

        step, rest = number(r"multiple of (\d+)", 1), number(r"(\d+) more than", 0)
        least, most = number(r"at least (\d+)", 1), number(r"at most (\d+)", size)
        return size % step == rest and least <= size <= most

    return allows


def assert_as_declared(proto, results, sizes):
    for output, result in zip(proto.graph.output, results, strict=True):
        for dim, size in zip(dims_of(output), result.shape, strict=True):
            assert sizes.get(dim, dim) == size or not isinstance(sizes.get(dim, dim or "?"), int)


def is_misinferred(proto, results):
    """A Scan sizes its outputs by onnx's inference, which some Slices in onnxruntime defy."""
    outputs = onnx.shape_inference.infer_shapes(proto, data_prop=True).graph.output
    sizes = (
        (dim.dim_value, size)
        for output, result in zip(outputs, results, strict=True)
        for dim, size in zip(output.type.tensor_type.shape.dim, result.shape, strict=False)
        if dim.HasField("dim_value")
    )
    return any(stated != size for stated, size in sizes)


def check_batch(seed):
    rows, count = (1, 1, 2)[seed % 3], 3
    before = graph_of(seed, N=rows, M=(3, "M")[seed % 2])
    names = [v.name for v in before.graph.input if dims_of(v)[:1] == [rows]] if before else []
    if not names:
        return "skipped"
    samples = [
        random_feeds(onnxpass.load(before), {"N": 1, "M": 3}, seed + i) for i in range(count)
    ]
    singles = [{**samples[0], **{n: sample[n][:1] for n in names}} for sample in samples]
    repeated = [{**row, **{n: np.repeat(row[n], rows, 0) for n in names}} for row in singles]
    runs = accepted_runs(before, [*repeated, samples[0]])
    if len(runs) <= count or is_misinferred(before, runs[0][1]):
        return "skipped"
    pipeline = f'unfreeze(axes={{0: "batch"}}, inputs={names})'
    if seed % 5 == 0 and rows == 1:
        shapes = {v.name: ["batch", *[None] * (len(dims_of(v)) - 1)] for v in before.graph.input}
        if all(len(shapes[name]) > 1 for name in names):
            pipeline = f"set_shape(shapes={ {name: shapes[name] for name in names} })"
    if (after := transformed(before, pipeline)) is None:
        return "refused"
    run = session(after)
    results = run({**singles[0], **{n: np.concatenate([s[n] for s in singles]) for n in names}})
    assert_as_declared(after, results, {"batch": count})
    for slot, result in enumerate(results):
        wanted = [outputs[slot] for _, outputs in runs[:count]]
        if result.ndim > wanted[0].ndim:
            assert_close([np.stack(wanted)], [result])
        elif result.shape == wanted[0].shape:
            assert_close(wanted, [result] * count)
        else:
            [axis] = np.flatnonzero(np.not_equal(result.shape, wanted[0].shape))
            assert_close(
                [np.concatenate([np.split(w, rows, axis)[0] for w in wanted], axis)], [result]
            )
    if rows > 1:
        assert_close(runs[-1][1], run(samples[0]))
    return "right"


def check_length(seed):
    """The model keeps its arithmetic on shapes, and only its inputs have a fixed length."""
    dynamic = graph_of(seed, N=(2, "N")[seed % 2], M="M")
    before, axes = fixed(dynamic, "M", FROZEN) if dynamic else (None, None)
    if not axes or any(len(own) > 1 for own in axes.values()):
        return "skipped"
    feeds = [random_feeds(onnxpass.load(dynamic), {"N": 2, "M": n}, seed) for n in (FROZEN, 7, 21)]
    runs = accepted_runs(dynamic, feeds)
    if not runs or runs[0][0] is not feeds[0]:
        return "skipped"
    if seed % 3 == 0:
        return check_padding(before, axes, runs)
    pipeline = f'unfreeze(axes={axes}, batch="")'
    if (after := transformed(before, pipeline)) is None:
        return "refused"
    run, allows = session(after), stated_sizes(before, pipeline)
    [(name, [axis]), *_] = axes.items()
    for given, expected in runs:
        if allows("M", size := given[name].shape[axis]):
            assert_close(expected, results := run(given))
            assert_as_declared(after, results, {"M": size})
    return "right"


def check_padding(before, axes, runs):
    """Each output is the start of the frozen model's on padded input."""
    fill = dict.fromkeys(axes, 0)
    if (after := transformed(before, f"pad_dynamic(axes={axes}, fill={fill})")) is None:
        return "refused"
    run = session(after)
    for given, dynamic in runs[:2]:
        padded = dict(given)
        for name, [axis] in axes.items():
            if given[name].shape[axis] > FROZEN:
                return "right"
            widths = [(0, FROZEN - n if a == axis else 0) for a, n in enumerate(given[name].shape)]
            padded[name] = np.pad(given[name], widths)
        for _, whole in accepted_runs(before, [padded]):
            results = run(given)
            starts = [w[(*map(slice, r.shape), ...)] for w, r in zip(whole, results, strict=True)]
            assert_close(starts, results)
            assert all(
                r.size >= min(d.size, w.size)
                for r, d, w in zip(results, dynamic, whole, strict=True)
            )
    return "right"


def check_baked(seed):
    """Every size is a constant in the graph."""
    rng = random.Random(seed)
    frozen = rng.choice([[16], [24], [16, 16], [8, 24]])
    names, rows = ["h", "w"][: len(frozen)], rng.choice([1, 1, 2])
    batch, lengths = rng.choice([1, 3]), [rng.choice([8, 12, 15, 16, 32]) for _ in frozen]
    kind = rng.choice(["unfreeze", "unfreeze", "set_shape", "pad_dynamic"])
    if kind == "pad_dynamic":
        batch, lengths = rows, list(map(min, lengths, frozen))
    try:
        before, other = sized_model(seed, rows, frozen), sized_model(seed, batch, lengths)
    except (onnxpass.OnnxpassError, ValueError):
        return "skipped"
    generator, channels = np.random.default_rng(seed), dims_of(before.graph.input[0])[1]
    feeds = {"x": hard_array(generator, "f", [batch, channels, *lengths], "quarters")}
    runs = accepted_runs(other, [feeds])
    samples = [{"x": generator.standard_normal([rows, channels, *frozen], "f")} for _ in range(2)]
    frozen_runs = accepted_runs(before, samples)
    if not runs or not frozen_runs:
        return "skipped"
    # Up to rounding, as the mean of a Softmax is always the same.
    frozen_results = (outputs[0] for _, outputs in frozen_runs)
    if kind == "pad_dynamic" and np.allclose(*frozen_results, rtol=1e-6, atol=0):
        return "skipped"  # An output that ignores the input keeps what it has of the frozen size.
    axes = dict(enumerate(names, 2))
    pipeline = {
        "unfreeze": f"unfreeze(axes={ {0: 'batch', **axes} })",
        "set_shape": f"set_shape(shapes={ {'x': [batch, channels, *lengths]} })",
        "pad_dynamic": f"pad_dynamic(axes={axes})",
    }[kind]
    if kind == "pad_dynamic" and any(node.op_type == "Shape" for node in before.graph.node):
        return "skipped"  # There a length that is read stays the frozen one.
    if rng.random() < 0.3 and not any(node.op_type == "Shape" for node in before.graph.node):
        before = transformed(before, "optimize")
    if (after := transformed(before, pipeline)) is None:
        return "refused"
    if kind == "unfreeze" and not all(map(stated_sizes(before, pipeline), names, lengths)):
        return "refused"
    if kind == "set_shape" and any("no constant was" in w for w in told(before, pipeline).warnings):
        return "warned"
    assert_close(runs[0][1], results := session(after)(feeds), atol=1e-4)
    assert_as_declared(after, results, {"batch": batch, **dict(zip(names, lengths, strict=True))})
    return "right"


def test_a_batch_is_the_frozen_model_row_by_row():
    check_seeds(check_batch, 50)


def test_a_length_is_the_dynamic_graph():
    check_seeds(check_length, 70, least_right=0.1)


def test_baked_sizes_are_the_graph_built_at_the_other_size():
    check_seeds(check_baked, 50)
