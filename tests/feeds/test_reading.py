"""Feeds as people keep them."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxpass import FileError, TensorType, UsageError
from onnxpass.ir.types import OtherType
from onnxpass.runtime.feeds import ValueInfo, contradicted_dims, load_feeds, misfit

X = ValueInfo("x", TensorType.of("float32", ["n"]))
Y = ValueInfo("y", TensorType.of("float32", ["n"]))
SCALE = ValueInfo("scale", TensorType.of("float32", []), has_default=True)


def firsts(samples, name="x"):
    return [int(feeds[name][0]) for feeds in samples]


def write_data_set(folder, *named_numbers):
    folder.mkdir()
    for place, (name, number) in enumerate(named_numbers):
        tensor = numpy_helper.from_array(np.float32([number]), name)
        onnx.save_tensor(tensor, folder / f"input_{place}.pb")
    onnx.save_tensor(numpy_helper.from_array(np.float32([-1])), folder / "output_0.pb")


def test_a_folder_of_archives_is_read_in_natural_order(tmp_path):
    for number in (10, 2, 1):
        np.savez(tmp_path / f"sample{number}.npz", x=np.float32([number]))
    (tmp_path / "._sample1.npz").write_bytes(b"resource fork")
    (tmp_path / "notes.txt").write_text("hello")
    samples = load_feeds([tmp_path, {"x": np.float32([7])}], [X])
    assert firsts(samples) == firsts(samples) == [1, 2, 10, 7]
    assert (len(samples), firsts(samples[1:3]), firsts([samples[-1]])) == (4, [2, 10], [7])


def test_a_file_is_read_only_when_its_turn_comes(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.float32([1]))
    (tmp_path / "b.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:60])
    samples = load_feeds(tmp_path, [X])
    assert (len(samples), firsts(samples[:1])) == (2, [1])
    with pytest.raises(FileError, match=r"b\.npz is not a whole"):
        samples[1]


def test_onnx_data_sets_go_by_name_or_else_by_position(tmp_path):
    write_data_set(tmp_path / "test_data_set_0", ("y", 1), ("x", 2))
    write_data_set(tmp_path / "test_data_set_1", ("", 3), ("", 4))
    write_data_set(tmp_path / "test_data_set_2", ("data_0", 5), ("data_1", 6))
    samples = load_feeds(tmp_path, [SCALE, X, Y])
    assert (firsts(samples), firsts(samples, "y")) == ([2, 3, 5], [1, 4, 6])
    assert firsts(load_feeds(tmp_path / "test_data_set_1", [X, Y])) == [3]
    with pytest.raises(FileError, match="holds 2 inputs, but the model takes 1"):
        load_feeds(tmp_path, [X])[1]


def test_a_data_set_may_hold_a_sequence(tmp_path):
    sequence = numpy_helper.from_list([np.float32([1]), np.float32([2, 3])], "parts")
    (tmp_path / "input_0.pb").write_bytes(sequence.SerializeToString())
    declared = OtherType(onnx.helper.make_sequence_type_proto(X.type.to_proto()))
    (feeds,) = load_feeds(tmp_path, [ValueInfo("parts", declared)])
    assert [part.tolist() for part in feeds["parts"]] == [[1], [2, 3]]


@pytest.mark.parametrize("data", [b"", b"not a tensor"])
def test_a_damaged_data_set_is_named(tmp_path, data):
    (tmp_path / "input_0.pb").write_bytes(data)
    with pytest.raises(FileError, match=r"input_0\.pb is not a whole TensorProto"):
        load_feeds(tmp_path, [X])[0]


def test_a_data_set_reads_no_other_file(tmp_path):
    tensor = numpy_helper.from_array(np.float32([1]), "x")
    onnx.external_data_helper.set_external_data(tensor, "other")
    (tmp_path / "input_0.pb").write_bytes(tensor.SerializeToString())
    with pytest.raises(FileError, match="in another file"):
        load_feeds(tmp_path, [X])[0]


def test_bare_arrays_feed_the_only_input_without_a_default(tmp_path):
    for number in (1, 2):
        np.save(tmp_path / f"{number}.npy", np.array([number], ">f4"))
    assert firsts(load_feeds(tmp_path, [SCALE, X])) == [1, 2]
    assert misfit(load_feeds(tmp_path / "2.npy", [X])[0], [X]) is None
    with pytest.raises(FileError, match="no input names, but the model takes 'x', 'y'"):
        load_feeds(tmp_path / "2.npy", [X, Y])[0]


def test_arrays_named_after_the_inputs_are_one_set(tmp_path):
    np.save(tmp_path / "x.npy", np.float32([1]))
    np.save(tmp_path / "y.npy", np.float32([2]))
    samples = load_feeds(tmp_path, [X, Y])
    assert (firsts(samples), firsts(samples, "y")) == ([1], [2])


def test_what_is_no_source_is_refused_at_once(tmp_path):
    with pytest.raises(FileError, match="holds no feeds"):
        load_feeds(tmp_path)
    with pytest.raises(FileError, match="cannot read"):
        load_feeds([tmp_path / "missing.npz"])
    with pytest.raises(UsageError, match="not ndarray"):
        load_feeds([np.zeros(3)])


def test_a_generator_is_drawn_on_lazily_and_only_once():
    drawn = []

    def reusing_its_buffer():
        buffer = np.zeros(1, np.float32)
        for number in range(5):
            drawn.append(number)
            buffer[0] = number
            yield {"x": buffer}

    samples = load_feeds(reusing_its_buffer())
    assert samples
    assert (firsts(samples[:2]), drawn) == ([0, 1], [0, 1])
    assert firsts(samples) == firsts(load_feeds(samples)) == drawn == [0, 1, 2, 3, 4]


def test_a_generator_that_failed_does_not_seem_to_have_ended():
    samples = load_feeds({"x": np.float32([1 / number])} for number in (1, 0))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            len(samples)


def test_memory_does_not_grow_with_the_number_of_feeds():
    tracemalloc.start()
    samples = load_feeds({"x": np.full(50_000, number, np.float32)} for number in range(50))
    assert firsts(samples) == firsts(samples) == list(range(50))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 200_000


def test_feeds_may_contradict_a_dim_name():
    image = ValueInfo("image", TensorType.of("float32", [1, "side", "side"]))
    feeds = {"x": np.zeros(2, "f"), "y": np.zeros(2, "f"), "image": np.zeros((1, 2, 3), "f")}
    assert misfit(feeds, [X, Y, image]) is None
    assert contradicted_dims([feeds], [X, Y, image]) == {"side"}
    assert contradicted_dims([feeds | {"y": np.zeros(3, "f")}], [X, Y, image]) == {"side", "n"}
    assert "takes float32[1, side, side]" in misfit({"image": np.zeros((2, 2, 2), "f")}, [image])
