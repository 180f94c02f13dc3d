"""If, Loop, Scan, sequences and optionals, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import tenjit
from tenjit.dialect.interpreter import interpret
from tenjit.errors import ModelError
from tenjit.frontends.onnx import import_onnx
from tests.support.onnx_tools import assert_same, normal, run_onnxruntime


def parse(text, opset=20):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]> m {text}'
    )


def check(model, *calls):
    compiled = tenjit.compile(model)
    for feeds in calls:
        feeds = {name: np.asarray(value) for name, value in feeds.items()}
        assert_same(compiled.run(feeds), run_onnxruntime(model, feeds))
    return compiled


def test_branches_nest_and_read_outer_values(device):
    model = parse("""(float[n,3] x, bool c) => (float[?,3] y) <float zero = {0}> {
        y = If(c) <
            then_branch = a () => (float[?,3] t) { t = Concat<axis = 0>(outer, x) },
            else_branch = b () => (float[?,3] e) <float[3] k = {1, 2, 3}> {
                sum = ReduceSum<keepdims = 0>(x)
                positive = Greater(sum, zero)
                e = If(positive) <
                    then_branch = c () => (float[?,3] u) { u = Mul(x, k) },
                    else_branch = d () => (float[?,3] v) { v = Identity(outer) }> }>
        outer = Exp(x) }""")
    x = abs(normal(4, 3))
    check(model, {"x": x, "c": True}, {"x": x[:1], "c": False}, {"x": -x, "c": False})


def test_a_constant_condition_leaves_the_other_branch_alone():
    model = parse("""(float[2,3] x) => (float[2,3] y) <int64 six = {6}> {
        size = Size(x)
        c = Equal(size, six)
        y = If(c) <then_branch = a () => (float[2,3] t) { t = Neg(x) },
                   else_branch = b () => (float[2,3] e) { e = MatMul(x, x) }> }""")
    x = normal(2, 3)
    np.testing.assert_array_equal(interpret(import_onnx(model), [x])[0], -x)


def test_branches_of_unlike_rank_are_compiled_apart():
    model = parse("""(float[2,3] x, bool c) => (float[] y) {
        y = If(c) <then_branch = a () => (float[2,3] t) { t = Neg(x) },
                   else_branch = b () => (float e) { e = ReduceMax<keepdims = 0>(x) }> }""")
    check(model, {"x": normal(2, 3), "c": True}, {"x": normal(2, 3), "c": False})


def test_a_loop_ends_by_count_or_by_condition(device):
    model = parse("""(float[3] x, int64 most, bool go, float top) => (
            float[3] last, float[?] grown, float[?,3] all, int64[?] iterations) {
        last, grown, all, iterations = Loop(most, go, x, x) <body = b (
                int64 i, bool c, float[3] v, float[?] g) => (
                bool again, float[3] w, float[?] h, float[3] row, int64 iteration) {
            w = Add(v, x)
            h = Concat<axis = 0>(g, w)
            peak = ReduceMax<keepdims = 0>(w)
            again = Less(peak, top)
            row = Mul(w, w)
            iteration = Identity(i) }> }""")
    x, top = np.float32([1, -2, 0.5]), np.float32(4.5)
    counts = [(2, True), (np.iinfo(np.int64).max, True), (5, False), (0, True), (-1, True)]
    check(model, *({"x": x, "most": most, "go": go, "top": top} for most, go in counts))


def test_loops_nest_and_slice_by_their_iteration():
    model = parse("""(float[n,4] x) => (float[?,?,1] y) <int64[1] one = {1}, int64[1] zero = {0}> {
        sizes = Shape(x)
        rows, columns = Split<num_outputs = 2>(sizes)
        y = Loop(rows, "") <body = outer (int64 i, bool c) => (bool c2, float[?,1] line) {
            c2 = Identity(c)
            row = Gather(x, i)
            line = Loop(columns, "") <body = inner (int64 j, bool d) => (bool d2, float[1] e) {
                d2 = Identity(d)
                start = Unsqueeze(j, zero)
                end = Add(start, one)
                head = Slice(row, zero, end)
                e = ReduceSum(head) }> }> }""")
    check(model, {"x": normal(3, 4)}, {"x": normal(1, 4)})


SCAN_BODY = """body = b (float[2] s, float[2] p, float[2] q) => (
        float[2] t, float[2] u, float[2] v) {
    product = Mul(s, p)  t = Add(product, q)  u = Identity(t)  v = Sub(t, p) }"""


def test_scan_along_any_axis_in_either_direction(device):
    model = parse(f"""(float[2] s0, float[n,2] x, float[2,n] y) => (
            float[2] last, float[2,n] a, float[n,2] b) {{
        last, a, b = Scan(s0, x, y) <num_scan_inputs = 2, scan_input_axes = [0, -1],
            scan_input_directions = [1, 0], scan_output_axes = [-1, 0],
            scan_output_directions = [0, 1], {SCAN_BODY}> }}""")
    check(model, *({"s0": normal(2), "x": normal(n, 2), "y": normal(2, n)} for n in (1, 5)))


def test_the_first_scan_has_a_batch_with_lengths():
    model = parse(
        f"""(int64[3] n, float[3,2] s0, float[3,4,2] x, float[3,4,2] y) => (
            float[3,2] last, float[3,4,2] a, float[3,4,2] b) {{
        last, a, b = Scan(n, s0, x, y) <num_scan_inputs = 2, directions = [0, 1],
            {SCAN_BODY}> }}""",
        opset=8,
    )
    feeds = {"s0": normal(3, 2), "x": normal(3, 4, 2), "y": normal(3, 4, 2, seed=1)}
    compiled = check(model, {"n": [4, 1, 3], **feeds})
    with pytest.raises(tenjit.InputError, match="length must be from 0 to"):
        compiled(n=[4, 5, 3], **feeds)


def test_sequences_and_optionals_inside_a_graph():
    model = parse("""(float[5,n] x, int64 i, bool c) => (
            float[?,?] y, float[?] picked, int64 length, bool has, float[?,?,?] z)
            <int64 two = {2}, int64 three = {3}, int64 back = {-1}> {
        parts = SplitToSequence(x, two)
        fewer = SequenceErase(parts, two)
        more = SequenceInsert(fewer, x, back)
        mapped = SequenceMap(more) <body = f (float[?,?] a) => (float[?,?] b) { b = Relu(a) }>
        chosen = If(c) <then_branch = t () => (seq(float[?,?]) p) { p = Identity(mapped) },
                        else_branch = e () => (seq(float[?,?]) q) { q = Identity(parts) }>
        y = ConcatFromSequence<axis = 0>(chosen)
        rows = SplitToSequence<keepdims = 0>(x)
        some = Optional(rows)
        has = OptionalHasElement(some)
        again = OptionalGetElement(some)
        picked = SequenceAt(again, i)
        length = SequenceLength(more)
        none = SequenceEmpty()
        list = Loop(three, "", none) <body = g (int64 k, bool d, seq(float[?,?]) old) => (
                bool d2, seq(float[?,?]) new) {
            d2 = Identity(d)
            factor = CastLike(k, x)
            scaled = Mul(x, factor)
            new = SequenceInsert(old, scaled) }>
        z = ConcatFromSequence<axis = -1, new_axis = 1>(list) }""")
    check(model, {"x": normal(5, 3), "i": -2, "c": True}, {"x": normal(5, 1), "i": 0, "c": False})


def test_a_sequence_of_too_many_tensors_is_refused():
    nodes = "s = SplitToSequence(x) y = ConcatFromSequence<axis = 0>(s)"
    with pytest.raises(tenjit.UnsupportedError, match="at most 16384 tensors"):
        import_onnx(parse(f"(float[1000000000] x) => (float[n] y) {{ {nodes} }}"))


def test_a_function_hands_its_attributes_into_subgraphs():
    model = parse("""(float[4] x, bool c) => (float[4] y) { y = own.Leak<slope = 3.0>(x, c) }
        <domain: "own", opset_import: ["" : 20]> Leak <slope> (a, on) => (b) {
            b = If(on) <then_branch = t () => (float[4] p) {
                            p = LeakyRelu<alpha: float = @slope>(a) },
                        else_branch = e () => (float[4] q) { q = Identity(a) }> }""")
    x = np.float32([-1, 2, -3, 0])
    got = interpret(import_onnx(model), [x, np.array(True)])[0]
    np.testing.assert_array_equal(got, [-3, 2, -9, 0])


def test_unsupported_ops_in_subgraphs_are_in_the_one_error():
    model = parse("""(float[4] x, bool c) => (float[4] y) {
        [first] z = own.Magic(x)
        y = If(c) <then_branch = t () => (float[4] p) { [deep] p = own.Spell(z) },
                   else_branch = e () => (float[4] q) { q = own.Magic(z) }> }""")
    with pytest.raises(tenjit.UnsupportedError) as caught:
        import_onnx(model)
    assert str(caught.value).splitlines()[1:] == [
        "  own.Magic (opset 1) in Magic 'first' and 1 more",
        "  own.Spell (opset 1) in Spell 'deep'",
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("s = SequenceConstruct(x)  y = Neg(s)", "cannot be a sequence of float32"),
        ("y = SequenceLength(x)", r"cannot be float32\[4\]"),
        ("s = SequenceConstruct(x)  y = SequenceAt(s, k)", "a position among 1, got 2"),
        ("o = Optional<type = float[4]>()  y = OptionalGetElement(o)", "has an element"),
        ('y = Loop(k, "") <body = b (int64 i) => (bool c) { c = Not(i) }>', "expected 2 input"),
        ('y = Loop(k, "") <body = b (int64 i, bool c) => (bool c, float ghost) {}>', "'ghost'"),
    ],
)
def test_malformed_graphs(body, message):
    with pytest.raises(ModelError, match=message):
        import_onnx(parse(f"(float[4] x) => (float[4] y) <int64 k = {{2}}> {{ {body} }}"))
