"""What the importer makes of a model's structure, and of models that are broken."""

import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tenjit.dialect.interpreter import interpret
from tenjit.errors import Error, ModelError, UnsupportedError
from tenjit.frontends.onnx import import_onnx
from tenjit.frontends.onnx.registry import DEFINITIONS, OLDEST_OPSET, OnnxDefinition, OnnxNode
from tenjit.frontends.onnx.support import find_schema

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def parse(body, inputs="float[2,3] x", opset=20, functions=""):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]>'
    return onnx.parser.parse_model(f"{header} m ({inputs}) => (float[9] y) {body} {functions}")


def run(model):
    return interpret(import_onnx(model), [X])[0]


def test_nodes_may_come_in_any_order():
    model = parse("{ y = Add(a, b)  b = Neg(a)  a = Abs(x) }")
    np.testing.assert_array_equal(run(model), 0 * X, strict=True)


def test_an_input_with_an_initializer_is_a_constant():
    model = parse("<float k = {2}> { y = Mul(x, k) }", "float[2,3] x, float k")
    np.testing.assert_array_equal(run(model), 2 * X)


def test_ops_remember_their_node():
    [y] = import_onnx(parse("{ [soft] y = Softsign(x) }")).outputs
    assert y.sources == ("Softsign 'soft'",)


def test_labels_are_opaque_and_unnamed_sizes_are_distinct():
    model = parse("{ y = Identity(x) }", "float[a,a,a,?,?,1,x_3] x")
    sizes = model.graph.input[0].type.tensor_type.shape.dim
    sizes[1].dim_param, sizes[5].dim_value = "a + 1", -1
    shape = import_onnx(model).inputs[0].shape
    assert shape[0] == shape[2]
    assert len(set(shape)) == 6
    assert import_onnx(model, {"a": 2, "a + 1": 7}).inputs[0].shape[:3] == (2, 7, 2)


def test_pinning_an_unknown_label_lists_the_known_ones():
    with pytest.raises(Error, match=r"no dimension 'bach' to pin.*'batch', 'seq'"):
        import_onnx(parse("{ y = Abs(x) }", "float[batch,seq] x"), {"bach": 1})


FUNCTION = '<domain: "own", opset_import: ["" : 20, "own" : 1]>'


def test_local_functions_are_expanded():
    functions = f"""
        {FUNCTION} Leak <slope: float = 0.5> (a, top) => (b) {{
            t = LeakyRelu<alpha: float = @slope>(a)  b = Clip(t, "", top) }}
        {FUNCTION} Twice <slope> (a) => (b) {{
            t = own.Leak<slope: float = @slope>(a)  b = own.Leak(t) }}"""
    model = parse("{ t = Neg(x)  y = own.Twice<slope = 3.0>(t) }", functions=functions)
    np.testing.assert_array_equal(run(model), -1.5 * X)


def test_a_function_cannot_call_itself():
    model = parse("{ y = own.F(x) }", functions=FUNCTION + " F (a) => (b) { b = own.F(a) }")
    with pytest.raises(ModelError, match="'F' calls itself"):
        import_onnx(model)


def test_all_unsupported_ops_are_listed_at_once():
    body = """{ [one] a = StringSplit(x)  b = StringSplit(a)  [two] c = own.Magic(b)
        [three] d = own.F(c)  [four] e = Gelu<approximate = "fast">(d)  y = Cast<to = 8>(e) }"""
    functions = FUNCTION + " F (a) => (b) { b = ImageDecoder(a) }"
    with pytest.raises(UnsupportedError) as caught:
        import_onnx(parse(body, functions=functions))
    assert str(caught.value).splitlines()[1:] == [
        "  StringSplit (opset 20) in StringSplit 'one' and 1 more",
        "  own.Magic (opset 1) in Magic 'two'",
        "  ImageDecoder (opset 20) in F 'three'",
        "  Gelu (opset 20) with approximate='fast' (not one of ['none', 'tanh']) in Gelu 'four'",
        "  Cast (opset 20) to string in Cast 'y'",
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{ y = Add(x) }", "Add 'y': expected 2 input"),
        ("{ y, z = Abs(x) }", "Abs 'y': expected 1 output"),
        ('{ y = Add(x, "") }', "the input 'B' is required"),
        ("{ y = Add(x, ghost) }", "Add 'y': nothing defines its input 'ghost'"),
        ("{ z = Abs(x) }", "nothing defines the output 'y'"),
        ("{ y = Abs(x)  y = Neg(x) }", "'y' is defined twice"),
        ("{ y = Abs(z)  z = Neg(y) }", "depends on its own output"),
        ("{ y = Concat(x, x) }", "the attribute 'axis' is required"),
        ("{ y = Softmax<axis = 1.0>(x) }", "'axis' must be of type INT, got FLOAT"),
        ("{ y = Softmax<axes = 1>(x) }", "there is no attribute 'axes'"),
        ("{ y = Softmax<axis = 2>(x) }", "axis 2 is out of range"),
        ("{ y = Squeeze<axes = [0]>(x) }", "there is no attribute 'axes'"),
        ("{ y = Cast<to = 999>(x) }", "expected an element type"),
        ("<float[0,4611686018427387904] k = {}> { y = Abs(k) }", "is too large"),
        ("{ y = Not(x) }", "must be bool, got float32[2, 3]"),
        ("{ y = MatMul(x, x) }", "cannot multiply"),
        ("{ y = MaxPool<kernel_shape = [2]>(x) }", "expected batch, channel and spatial axes"),
        ("<int64 k = {1}> { y = Add(x, k) }", "must be float32, got int64[]"),
        ("<int64[1] k = {4}> { y = Reshape(x, k) }", "cannot reshape [2, 3] to [4]"),
        ("<int64[2] k = {9223372036854775807, 1}> { y = Tile(x, k) }", "more elements than"),
        ("<int64 k = {2}> { y = Gather(x, k) }", "index 2 is out of range"),
        ("<float[3] k = {1, 2}> { y = Add(x, k) }", "initializer 'k': expected the elements"),
    ],
)
def test_malformed_nodes(body, message, tmp_path):
    onnx.save(parse(body), tmp_path / "bad.onnx")
    with pytest.raises(ModelError, match=r"bad\.onnx: .*" + re.escape(message)):
        import_onnx(tmp_path / "bad.onnx")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (parse("{ y = Add(x, x) }", opset=6), "Add (opset 6)"),
        (parse("{ y = Abs(x) }", opset=999), "expected an opset from 1"),
        (parse("{ y = Identity(x) }", "string[2] x"), "input 'x': the element type string"),
        (parse("{ y = Identity(x) }", "seq(float[2]) x"), "input 'x': expected a tensor"),
        (parse("{ y = Identity(x) }", "float[] x"), "the rank of an input must be declared"),
        (parse("{ y = Cast<to = 17>(x) }"), "to float8e4m3fn in Cast 'y'"),
        (parse("{ y = Squeeze(x, x) }", "int64[99] x"), "'axes' depends on run-time data"),
        (parse("{ y = Squeeze(x) }", "float[n] x"), "depends on whether n is 1"),
        (parse('{ y = Gelu<approximate = "fast">(x) }'), "not one of ['none', 'tanh']"),
        (parse("{ y = SequenceConstruct(x) }"), "output 'y': expected a tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_unsupported(model, message):
    with pytest.raises(UnsupportedError, match=re.escape(message)):
        import_onnx(model)


def test_a_definition_refuses_what_it_does_not_know():
    graph = import_onnx(parse("{ y = Abs(x) }"))
    definition, node = OnnxDefinition(lambda x: x, OLDEST_OPSET), OnnxNode(graph, 20, 1, {})
    with pytest.raises(UnsupportedError, match="the attribute 'new'"):
        definition(node, graph.inputs, {"new": 1})
    with pytest.raises(UnsupportedError, match="input 1"):
        definition(node, graph.inputs * 2, {})


def test_definitions_take_every_attribute_of_every_opset():
    missed = {
        (schema.name, name)
        for schema in onnx.defs.get_all_schemas_with_history()
        if schema.name in DEFINITIONS
        and onnx.defs.get_schema(schema.name, max(schema.since_version, OLDEST_OPSET)).since_version
        == schema.since_version
        for name in schema.attributes
        if not any(name in definition.parameters for definition in DEFINITIONS[schema.name])
    }
    texts = {"value_string", "value_strings", "pool_strings"}
    assert {name for _, name in missed} == {"sparse_value", *texts}


def test_every_definition_is_of_a_standard_op():
    newest = onnx.defs.onnx_opset_version()
    strangers = [name for name in DEFINITIONS if "." not in name and not find_schema(name, newest)]
    assert strangers == ["SimplifiedLayerNormalization"]  # ONNX Runtime puts it in that domain.


# Files

WEIGHTS = np.arange(300, dtype=np.float32).reshape(3, 100)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1200\n"


def weighted_model():
    model = parse("{ y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    return model


def save_with_data_file(folder, location="m.data", **fields):
    model = weighted_model()
    [w] = model.graph.initializer
    w.ClearField("raw_data")
    w.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **fields}.items():
        w.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    (folder / "m.data").write_bytes(bytes(fields.get("offset") == 8) * 8 + WEIGHTS.tobytes())
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (b"<html>404</html>", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX model"),
        (POINTER, "Git LFS pointer"),
    ],
)
def test_files_that_are_not_models(content, message, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=rf"m\.onnx: .*{message}"):
        import_onnx(tmp_path / "m.onnx")


def test_a_garbled_name(tmp_path):
    content = weighted_model().SerializeToString()
    (tmp_path / "m.onnx").write_bytes(content.replace(b"MatMul", b"Mat\xfful"))
    with pytest.raises(ModelError, match="expected names in UTF-8"):
        import_onnx(tmp_path / "m.onnx")


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(ModelError, match=r"m\.onnx: .*No such file"):
        import_onnx(tmp_path / "m.onnx")
    with pytest.raises(ModelError, match="Is a directory"):
        import_onnx(tmp_path)


def test_a_file_cut_anywhere_is_an_error(tmp_path):
    model, path = weighted_model(), tmp_path / "m.onnx"
    model.opset_import.pop()
    content = model.SerializeToString()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(ModelError, match=r"m\.onnx"):
            import_onnx(path)
    path.write_bytes(content)
    np.testing.assert_array_equal(run(path), X @ WEIGHTS)


def test_external_data_is_mapped(tmp_path):
    path = save_with_data_file(tmp_path, offset=8, length=WEIGHTS.nbytes)
    np.testing.assert_array_equal(run(path), X @ WEIGHTS)
    [weights] = import_onnx(path).weights.values()
    assert not weights.flags.owndata and not weights.flags.writeable


def test_external_data_in_a_download_cache(tmp_path):
    save_with_data_file(tmp_path / "blobs")
    (snapshot := tmp_path / "snapshot").mkdir()
    for name, blob in [("m.onnx", "1a"), ("m.data", "2b")]:
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (snapshot / name).symlink_to(f"../blobs/{blob}")
    np.testing.assert_array_equal(run(snapshot / "m.onnx"), X @ WEIGHTS)


def test_a_linked_model_reaches_no_further_by_name(tmp_path):
    save_with_data_file(tmp_path / "home", "../home/m.data")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "m.onnx").symlink_to("../home/m.onnx")
    with pytest.raises(ModelError, match="inside the model's folder"):
        import_onnx(tmp_path / "model" / "m.onnx")


def test_external_data_stays_in_the_folder(tmp_path):
    (outside := tmp_path / "outside").write_bytes(WEIGHTS.tobytes())
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "link").symlink_to(outside)
    (tmp_path / "model" / "up").symlink_to(tmp_path)
    save_with_data_file(tmp_path / "model2")
    for location in (
        "../outside",
        outside,
        "link",
        "up/outside",
        "a/../../outside",
        "../model2/m.data",
    ):
        with pytest.raises(ModelError, match="inside the model's folder"):
            import_onnx(save_with_data_file(tmp_path / "model", location))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"location": "other.data"}, "other.data is missing"),
        ({"location": "pointer"}, "Git LFS pointer"),
        ({"location": "empty"}, "truncated: expected at least 1200 bytes, got 0"),
        ({"offset": 4}, "truncated: expected at least 1204 bytes, got 1200"),
        ({"offset": -4}, "needs a location, offset and length"),
        ({"offset": "9" * 5000}, "needs a location, offset and length"),
        ({"location": "."}, "is missing"),
        ({"length": 600}, "expected 1200 bytes for float32[3, 100], got 600"),
    ],
)
def test_bad_external_data(fields, message, tmp_path):
    (tmp_path / "pointer").write_bytes(POINTER)
    (tmp_path / "empty").touch()
    with pytest.raises(ModelError, match="initializer 'w': .*" + re.escape(message)):
        import_onnx(save_with_data_file(tmp_path, **fields))


def test_a_proto_has_no_folder_for_its_data(tmp_path):
    model = onnx.load(save_with_data_file(tmp_path), load_external_data=False)
    with pytest.raises(ModelError, match="pass the model's path"):
        import_onnx(model)


def test_equal_nodes_are_traced_once_unless_they_draw():
    graph = import_onnx(parse("{ a = NonZero(x)  b = NonZero(x)  y = Add(a, b) }"))
    assert len(graph.data_dependent_symbols) == 1
    np.testing.assert_array_equal(interpret(graph, [X])[0], 2 * np.array(X.nonzero()))
    assert run(parse("{ a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b) }")).all()
    differing = "{ a = Elu<alpha = 1.0>(n)  b = Elu<alpha = 3.0>(n)  n = Neg(x)  y = Sub(b, a) }"
    np.testing.assert_allclose(run(parse(differing)), 2 * np.expm1(-X), rtol=1e-5)
