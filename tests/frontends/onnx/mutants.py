"""Mutates ONNX models and compiles them: `python -m tests.frontends.onnx.mutants COUNT`.

A mutant follows from its seed and the corpus. It must compile and run, or be refused with an
`Error` that is no `InternalError`. A child process does the work, so aborts and hangs show.
"""

import argparse
import contextlib
import math
import os
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor as Field
from onnx import AttributeProto, ModelProto, TensorProto, helper, numpy_helper

import tenjit
from tenjit.errors import InternalError
from tenjit.frontends.onnx import import_onnx
from tenjit.frontends.onnx.registry import DEFINITIONS
from tools import conformance

#: What the child may spend on one mutant, in seconds of CPU time, and in bytes.
SECONDS, MEMORY = 10, 6 << 30
OUTCOMES = ("refused", "imported", "compiled", "ran")

INTEGERS = [*range(-4, 9), 0, 0, -1, 1, 33, 1000, 1 << 20, 1 << 31, 1 << 40, 1 << 62]
INTEGERS += [-(1 << 31), (1 << 63) - 1, -(1 << 63)]
FLOATS = [0.0, -0.0, -1.0, 0.5, 3.0, 1e-40, 1e9, 3e38, -3e38, math.inf, -math.inf, math.nan]
TEXTS = ["", "n", "i0", "a b", '"\\\n%s', "\0", "é", "->", "...", "../x", "ai.onnx"]
OP_TYPES = sorted(name for name in DEFINITIONS if "." not in name)

OWN = '<domain: "own", opset_import: ["" : 20, "own" : 1]>'
#: What the node tests lack: functions of a model's own, and subgraphs within subgraphs.
STRUCTURED = [
    f"""m (float[n,3] x) => (float[n,3] y) {{ t = Neg(x)  y = own.Twice<slope = 3.0>(t) }}
    {OWN} Leak <slope: float = 0.5> (a) => (b) {{ b = LeakyRelu<alpha: float = @slope>(a) }}
    {OWN} Twice <slope> (a) => (b) {{ t = own.Leak<slope: float = @slope>(a)  b = own.Leak(t) }}""",
    """m (float[n,3] x, bool c) => (float[m,3] y, float[k,3] z) <int64 trips = {3}> {
    y, z = Loop(trips, c, x) <body = b (int64 i, bool go, float[m,3] v) => (bool on, float[m,3] w,
    float[3] row) <int64[1] axes = {0}> { on = Identity(go)  row = ReduceMax<keepdims = 0>(v, axes)
    w = If(c) <then_branch = t () => (float[m,3] p) { p = Concat<axis = 0>(v, x) },
    else_branch = e () => (float[m,3] q) { q = Tanh(v) }> }> }""",
]


def corpus(modules=()):
    """Small models: node tests as they are, and with constants for all inputs but the first."""
    header = '<ir_version: 10, opset_import: ["" : 20, "own" : 1]>'
    families = {"own": [onnx.parser.parse_model(header + text) for text in STRUCTURED]}
    for case in conformance.load(modules):
        graph, model = case.model.graph, ModelProto()
        model.CopyFrom(case.model)
        for info, value in list(zip(graph.input, conformance.arrays(case.data_sets[0][0])))[1:]:
            model.graph.initializer.append(numpy_helper.from_array(value, info.name))
        if len(graph.node) < 12 and model.ByteSize() < 8000:
            families.setdefault(graph.node[-1].op_type, []).extend([case.model, model, model])
    return [[model.SerializeToString() for model in family] for family in families.values()]


# Mutations


def messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from messages(part)


def pick(rng, model, kind):
    """A message of that class, or a loose one if the model has none."""
    return rng.choice([m for m in messages(model) if isinstance(m, kind)] or [kind()])


def names(model):
    nodes = (m for m in messages(model) if isinstance(m, onnx.NodeProto))
    return [name for node in nodes for name in (*node.input, *node.output, node.op_type)]


def scalar(rng, field, model):
    if field.type == Field.TYPE_ENUM:
        return rng.choice(field.enum_type.values).number
    if field.type in (Field.TYPE_STRING, Field.TYPE_BYTES):
        text = rng.choice(rng.choice([TEXTS, names(model) or TEXTS]))
        return text.encode() if field.type == Field.TYPE_BYTES else text
    if field.type in (Field.TYPE_FLOAT, Field.TYPE_DOUBLE):
        return rng.choice(FLOATS)
    return rng.choice(INTEGERS) if field.type == Field.TYPE_INT64 else rng.randrange(28)


def change(rng, model, message, field):
    """Set or clear a field. In a list, replace, drop, repeat or add an entry."""
    value = getattr(message, field.name)
    if not field.is_repeated:
        if field.message_type or rng.random() < 0.1:
            message.ClearField(field.name)
        else:
            setattr(message, field.name, scalar(rng, field, model))
    elif value and (way := rng.randrange(6)) < 5:
        place = rng.randrange(len(value))
        if way == 0:
            del value[place]
        elif way == 1 or field.message_type:
            value.append(value[place])
        else:
            value[place] = scalar(rng, field, model)
    elif field.message_type:
        value.add()
    else:
        value.append(scalar(rng, field, model))


def any_field(rng, model):
    message = rng.choice(list(messages(model)))
    present = [field for field, _ in message.ListFields() if rng.random() < 0.8]
    change(rng, model, message, rng.choice(present or message.DESCRIPTOR.fields))


def attribute(rng, model):
    """One that the op's schema has, so that the value gets as far as the op."""
    node = pick(rng, model, onnx.NodeProto)
    if not onnx.defs.has(node.op_type):
        return
    formals = sorted(onnx.defs.get_schema(node.op_type).attributes.items())
    for name, formal in rng.sample(formals, min(len(formals), 1)):
        found = next((a for a in node.attribute if a.name == name), None)
        found = found or node.attribute.add(name=name, type=formal.type.value)
        kinds = {"INT": "i", "FLOAT": "f", "STRING": "s", "INTS": "ints", "FLOATS": "floats"}
        if field := kinds.get(AttributeProto.AttributeType.Name(found.type)):
            for _ in range(rng.choice([1, 1, 2, 4])):
                change(rng, model, found, found.DESCRIPTOR.fields_by_name[field])


def input_shape(rng, model):
    sizes = rng.choice(model.graph.input).type.tensor_type.shape.dim
    way, size = rng.randrange(6), rng.choice(sizes or [sizes.add()])
    if way == 0:
        del sizes[rng.randrange(len(sizes)) :]
    elif way == 1:
        sizes.add(dim_value=rng.randrange(3))
    elif way < 4:
        size.dim_param = rng.choice("nm")
    else:
        size.dim_value = rng.choice([0, rng.choice(INTEGERS)])


def element_type(rng, model):
    code = rng.randrange(1, 17)
    for info in rng.choice([model.graph.input, [rng.choice(model.graph.input)]]):
        info.type.tensor_type.elem_type = code


def constant(rng, model):
    """A well-formed tensor with other values, or of another shape."""
    tensor = pick(rng, model, TensorProto)
    array = numpy_helper.to_array(tensor).copy()
    if array.size and rng.random() < 0.6:
        value = rng.choice(INTEGERS if array.dtype.kind in "iu" else FLOATS)
        array.flat[rng.randrange(array.size)] = np.array(value).astype(array.dtype)
    else:
        array = np.resize(array, [rng.randrange(5) for _ in range(rng.randrange(4))])
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def wiring(rng, model):
    """It makes cycles, and leaves values undefined or defined twice."""
    node = pick(rng, model, onnx.NodeProto)
    change(rng, model, node, node.DESCRIPTOR.fields_by_name[rng.choice(["input"] * 3 + ["output"])])


def other_op(rng, model):
    node = pick(rng, model, onnx.NodeProto)
    node.op_type = rng.choice(OP_TYPES)
    if rng.random() < 0.7:
        del node.attribute[:]


def opset(rng, model):
    rng.choice(model.opset_import).version = rng.randrange(onnx.defs.onnx_opset_version() + 2)


def into_function(rng, model):
    """The graph becomes a function, which now and then calls itself."""
    graph, name = model.graph, f"F{len(model.functions)}"
    ports = [info.name for info in graph.input], [info.name for info in graph.output]
    call = helper.make_node(name, *ports, domain="own")
    body = [*graph.node, *[call] * (rng.random() < 0.2)]
    model.functions.append(helper.make_function("own", name, *ports, body, model.opset_import))
    del graph.node[:]
    graph.node.append(call)


def into_subgraph(rng, model):
    """The graph becomes both sides of a branch."""
    graph, flag = model.graph, f"flag{len(model.graph.input)}"
    side = helper.make_graph(graph.node, "side", [], graph.output)
    for info in graph.output:
        info.name += "'"
    outputs = [info.name for info in graph.output]
    del graph.node[:]
    graph.node.append(helper.make_node("If", [flag], outputs, then_branch=side, else_branch=side))
    graph.input.append(helper.make_tensor_value_info(flag, TensorProto.BOOL, []))


MUTATIONS = [any_field, attribute, input_shape, constant] * 4
MUTATIONS += [element_type, wiring, wiring, other_op, other_op, opset, into_function, into_subgraph]


def with_other_bytes(rng, content):
    content, place = bytearray(content), rng.randrange(len(content))
    match rng.randrange(8):
        case 0:
            del content[place : place + rng.choice([1, 4, len(content)])]
        case 1:
            content[place:place] = rng.randbytes(rng.randrange(1, 5))
        case 2 | 3:
            content[place] = rng.choice([0, 0x7F, 0x80, 0xFF])
        case _:
            content[place] ^= 1 << rng.randrange(8)
    return bytes(content)


def mutant(families, seed):
    rng = random.Random(seed)
    content = rng.choice(rng.choice([*families, *[families[0]] * (len(families) // 20)]))
    if rng.random() < 0.15:
        return with_other_bytes(rng, content)
    model = ModelProto.FromString(content)
    for _ in range(rng.choice([1, 1, 2, 3])):
        # An earlier mutation may have taken what this one needs.
        with contextlib.suppress(IndexError, KeyError, TypeError, ValueError, OSError):
            rng.choice(MUTATIONS)(rng, model)
    return model.SerializeToString()


# The child


def outcome(path, compiles, announce):
    try:
        import_onnx(path)
        if not compiles:
            return "imported"
        model = tenjit.compile(path, cache=False, threads=1)
    except InternalError:
        raise
    except tenjit.Error:
        return "refused"
    shapes = [[3 if isinstance(n, str) else n for n in info.shape] for info in model.inputs]
    if any(math.prod(filter(None, shape)) > 10**6 for shape in shapes):
        return "compiled"
    announce("running")
    try:
        model(*(np.ones(shape, info.dtype) for shape, info in zip(shapes, model.inputs)))
    except InternalError:
        raise
    except tenjit.Error:
        return "compiled"
    return "ran"


def work(families, seeds, every, report):
    """Write to `report` what each mutant is up to, and last how it ended."""
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for seed in seeds:

        def announce(text, seed=seed):
            print(seed, text, file=report, flush=True)
            # Its signal ends the process, in native code too. A call may rightly never end.
            signal.setitimer(signal.ITIMER_PROF, 0.3 if text == "running" else SECONDS)

        announce("compiling")
        path = Path(tempfile.gettempdir()) / "mutant.onnx"
        path.write_bytes(mutant(families, seed))
        try:
            announce(outcome(path, seed % every == 0, announce))
        except Exception as error:
            cause = error.__cause__ or error
            frames = traceback.extract_tb(cause.__traceback__)
            places = [f"{'/'.join(Path(f.filename).parts[-2:])}:{f.lineno}" for f in frames[-3:]]
            announce(f"{cause!r:.150} at {' '.join(places)}")


def outcomes(families, seeds, every):
    """How each mutant ended. A child that dies is replaced."""
    found = {}
    while remaining := [seed for seed in seeds if seed not in found]:
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                work(families, remaining, every, open(writing, "w"))  # noqa: SIM115
            finally:
                os._exit(0)
        os.close(writing)
        with open(reading) as report:
            for line in report:
                seed, text = line.rstrip("\n").split(" ", 1)
                found[last := int(seed)] = text
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            endless = (found[last], -status) == ("running", signal.SIGPROF)
            found[last] = "compiled" if endless else f"{signal.strsignal(-status)}, {found[last]}"
    return found


def main(load=corpus):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--every", type=int, default=1, help="compile one in so many")
    parser.add_argument("--modules", nargs="*", default=(), help="of ONNX's node tests")
    parser.add_argument("--keep", type=Path, help="a folder for the mutants that fail")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    families = load(given.modules)
    tenjit.compile(ModelProto.FromString(families[0][0]), cache=False)  # Children start warm.
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        found = outcomes(families, range(given.first, given.first + given.count), given.every)
    failures = {seed: text for seed, text in found.items() if text not in OUTCOMES}
    for seed, text in failures.items():
        print(seed, text)
        if given.keep:
            (given.keep / f"{seed}.onnx").write_bytes(mutant(families, seed))
    print(dict(Counter("failed" if seed in failures else text for seed, text in found.items())))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
