"""Builds small ONNX models, and compares tenjit with ONNX Runtime on them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tenjit


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


class Builder:
    """`op.Relu(x)` adds a node. An argument that is not a value's name becomes an initializer.

    The model's outputs are the values that no node reads, and those given to `keep`.
    """

    def __init__(self, opset=20):
        self.proto = helper.make_model(
            helper.make_graph([], "test", [], []),
            opset_imports=[helper.make_opsetid("", opset)],
            ir_version=10,
        )
        self.graph = self.proto.graph
        self.inputs = {}
        self.kept = set()

    def with_microsoft(self):
        self.proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return self

    def input(self, name, *shape, dtype=np.float32):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.graph.input.append(helper.make_tensor_value_info(name, code, shape))
        self.inputs[name] = shape, dtype
        return name

    def constant(self, value):
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        name = f"c{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def keep(self, name):
        self.kept.add(name)
        return name

    def __getattr__(self, op_type):
        def add(*arguments, outputs=1, **attributes):
            name = f"{op_type.lower()}{len(self.graph.node)}"
            inputs = [a if isinstance(a, str) else self.constant(a) for a in arguments]
            results = [name] if outputs == 1 else [f"{name}_{n}" for n in range(outputs)]
            self.graph.node.append(helper.make_node(op_type, inputs, results, name, **attributes))
            return name if outputs == 1 else results

        return add

    def model(self):
        model = onnx.ModelProto.FromString(self.proto.SerializeToString())
        read = {name for node in self.graph.node for name in node.input} - self.kept
        for node in self.graph.node:
            model.graph.output.extend(
                onnx.ValueInfoProto(name=name) for name in node.output if name not in read
            )
        return model

    def feeds(self, **sizes):
        """Random inputs. Integers are small and not negative."""
        feeds = {}
        for seed, (name, (shape, dtype)) in enumerate(self.inputs.items()):
            values = normal(*(sizes.get(size, size) for size in shape), seed=seed)
            kind = np.dtype(dtype).kind
            values = values > 0 if kind == "b" else values if kind == "f" else abs(values) * 3
            feeds[name] = np.asarray(values).astype(dtype)
        return feeds

    def check(self, *calls):
        """Compile once, and compare on each of the feeds in `calls`, or else on random ones."""
        model = self.model()
        compiled = tenjit.compile(model)
        for feeds in calls or [self.feeds()]:
            assert_same(compiled.run(feeds), run_onnxruntime(model, feeds))
        return compiled

    def check_sizes(self, *sizes):
        """Compare at each of `sizes` with one compilation, then with the first of them pinned."""
        self.check(*(self.feeds(**entry) for entry in sizes))
        model, feeds = self.model(), self.feeds(**sizes[0])
        assert_same(tenjit.compile(model, dims=sizes[0]).run(feeds), run_onnxruntime(model, feeds))


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in model.graph.output]
    return dict(zip(names, session.run(names, feeds)))


def assert_same(got, want):
    assert list(got) == list(want)
    for name, expected in want.items():
        if expected.dtype.kind == "f":
            rtol, atol = (2e-3, 1e-3) if expected.dtype == np.float16 else (1e-4, 1e-5)
            np.testing.assert_allclose(got[name], expected, rtol, atol, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(got[name], expected, err_msg=name, strict=True)
