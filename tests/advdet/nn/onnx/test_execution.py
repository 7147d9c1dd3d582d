"""Every operator against onnxruntime, and the limits of the execution plan."""

from typing import Any, NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from onnx import TensorProto, numpy_helper
from onnx_factories import ModelBuilder, convert_model, run_onnxruntime, to_channels_first

from advdet.errors import UserError
from advdet.nn.onnx.execution import OPERATORS

RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(2, 6, 8, 3)).astype(np.float32)
SHAPE = (1, 3, 6, 8)
X = "images"
EMPTY = np.zeros(0, np.float32)
INT64_MAX = 2**63 - 1


class Call(NamedTuple):
    """A node whose inputs are names, constants or other calls. It stands for its last output."""

    op_type: str
    inputs: tuple[Any, ...]
    attributes: dict[str, Any]


def call(op_type, *inputs, **attributes):
    return Call(op_type, inputs, attributes)


def sample(*shape):
    return RNG.normal(size=shape)


def add_call(net, node):
    inputs = [add_call(net, x)[-1] if isinstance(x, Call) else x for x in node.inputs]
    outputs = net.add(node.op_type, *inputs, **node.attributes)
    return [outputs] if isinstance(outputs, str) else outputs


def build_model(node, opset=17):
    net = ModelBuilder(opset)
    return net.build_model(add_call(net, node), SHAPE)


ROWS = call("Reshape", X, [1, 18, 8])  # not channels-last
MATRIX = call("Reshape", X, [18, 8])
MAPS = call("Conv", call("Reshape", X, [3, 1, 6, 8]), sample(2, 1, 1, 1))  # three per image
POSITIVE = call("Exp", X)
INTEGERS = call("Cast", call("Mul", X, 9.0), to=TensorProto.INT64)
IS_POSITIVE, IS_SMALL = call("Greater", X, 0.0), call("Less", X, 0.5)
UNARY_OP_TYPES = """
    Abs Ceil Cos Erf Exp Floor HardSigmoid HardSwish Identity LeakyRelu Neg Relu Sigmoid Sin
    Softplus Tanh GlobalAveragePool
""".split()
RESIZE_MODES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
CASES_BY_OPSET = {
    9: [
        call("Upsample", X, [1.0, 1, 2, 2]),
        call("Slice", X, starts=[1, 0], ends=[3, -2], axes=[1, 3]),
        call("Clip", X, min=-0.5, max=0.25),
        call("Pad", X, pads=[0, 0, 1, 2, 0, 0, 0, 1], value=2.0),
        call("TopK", ROWS, k=3, output_count=2),
    ],
    10: [call("Resize", X, [1.0, 1, 2, 3], mode=mode) for mode in ("nearest", "linear")],
    11: [
        call("Softmax", X, axis=2),
        call("Split", X, axis=1, split=[1, 2], output_count=2),
        call("Unsqueeze", X, axes=[0, -1]),
        call("Squeeze", X, axes=[0]),
        call("ReduceSum", X, axes=[1]),
        call("Resize", X, EMPTY, [1.0, 1, 2, 2], nearest_mode="floor"),
        call("Resize", X, EMPTY, EMPTY, [1, 3, 12, 16]),
    ],
    17: [
        *(call(op_type, X) for op_type in UNARY_OP_TYPES),
        *(call(op_type, POSITIVE) for op_type in ("Log", "Sqrt", "Reciprocal")),
        *(call(op_type, X, POSITIVE) for op_type in ("Add", "Sub", "Mul", "Div", "Max", "Min")),
        call("Add", sample(3, 1, 1), X),
        call("Mul", X, sample(8)),
        call("Mul", X, sample(2, 1, 1, 1, 1)),
        call("Mul", X, call("GlobalAveragePool", X)),
        call("Mul", call("Sigmoid", X), X),
        call("Mul", X, call("Sigmoid", X)),
        call("Sub", sample(18, 1), ROWS),
        call("Add", MAPS, sample(2, 1, 1)),
        call("Pow", X, 2),
        call("Div", INTEGERS, 4),
        call("Mod", INTEGERS, 4),
        call("Mod", X, 0.3, fmod=1),
        call("Equal", INTEGERS, 0),
        call("And", IS_POSITIVE, IS_SMALL),
        call("Or", IS_POSITIVE, call("Not", IS_SMALL)),
        call("Where", IS_POSITIVE, X, 2.0),
        call("PRelu", X, sample(3, 1, 1)),
        call("LeakyRelu", X, alpha=0.1),
        call("HardSigmoid", X, alpha=0.4, beta=0.3),
        call("Clip", X, "", 0.5),
        call("Clip", X, 0.0, 0.5),
        *(call("Softmax", X, axis=axis) for axis in (1, 2, -1)),
        call("ReduceMax", ROWS, axes=[-1], keepdims=0),
        call("ReduceMin", X),
        call("ReduceMean", X, axes=[2, 3]),
        call("ReduceSum", X, [1], keepdims=0),
        call("ReduceSum", X, noop_with_empty_axes=1),
        call("ArgMax", X, axis=1),
        call("ArgMax", ROWS, axis=-1, keepdims=0),
        call("MatMul", X, call("Transpose", X, perm=[0, 1, 3, 2])),
        call("MatMul", ROWS, sample(8, 5)),
        call("MatMul", ROWS, sample(8)),
        call("Gemm", MATRIX, sample(5, 8), sample(5), transB=1, alpha=0.5, beta=2.0),
        call("Gemm", MATRIX, sample(18, 5), transA=1),
        call("BatchNormalization", X, sample(3), sample(3), sample(3), [1.0, 2, 3], epsilon=0.1),
        call("LayerNormalization", ROWS, sample(8), sample(8)),
        call("LayerNormalization", X, sample(6, 8), axis=2),
        call("Conv", X, sample(4, 3, 1, 1)),
        call("Conv", X, sample(4, 3, 3, 3), sample(4), pads=[1] * 4),
        call("Conv", X, sample(4, 3, 3, 3), pads=[1] * 4, strides=[2, 2]),
        call("Conv", X, sample(4, 3, 6, 6), pads=[2] * 4, strides=[2, 2]),
        call("Conv", X, sample(3, 1, 3, 3), pads=[1] * 4, group=3),
        call("Conv", X, sample(3, 1, 3, 3), pads=[1] * 4, group=3, strides=[2, 2]),
        call("Conv", X, sample(6, 1, 3, 3), pads=[1] * 4, group=3),
        call("Conv", X, sample(6, 1, 1, 3), pads=[0, 1, 1, 2], group=3, strides=[1, 2]),
        call("Conv", X, sample(4, 3, 3, 3), pads=[2] * 4, dilations=[2, 2]),
        call("Conv", X, sample(4, 3, 3, 3), auto_pad="SAME_UPPER", strides=[2, 2]),
        call("Conv", X, sample(4, 3, 2, 2), auto_pad="SAME_LOWER"),
        call("Conv", X, call("Neg", sample(4, 3, 3, 3)), auto_pad="VALID"),
        call("Conv", MAPS, sample(4, 1, 3, 3), pads=[1] * 4, group=2),
        call("ConvTranspose", X, sample(3, 4, 2, 2), sample(4), strides=[2, 2]),
        call("ConvTranspose", X, sample(3, 4, 4, 4), strides=[2, 2], pads=[1] * 4),
        call("MaxPool", X, kernel_shape=[5, 5], pads=[2] * 4),
        call("MaxPool", X, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
        call("MaxPool", X, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
        call("AveragePool", X, kernel_shape=[3, 3], pads=[1] * 4),
        call("AveragePool", X, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
        call("AveragePool", X, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
        *(
            call("Resize", X, "", "", [1, 3, 10, 5], mode=mode, coordinate_transformation_mode=name)
            for mode in ("nearest", "linear")
            for name in RESIZE_MODES
        ),
        call("Reshape", X, [0, -1, 2]),
        call("Reshape", X, call("Concat", call("Shape", X, end=2), [-1], axis=0)),
        call("Reshape", X, call("Unsqueeze", call("Gather", [2, -1], 1), [0])),
        call("Flatten", X, axis=-1),
        call("Squeeze", X),
        call("Unsqueeze", ROWS, [-1, 1]),
        call("Transpose", X),
        call("Transpose", X, perm=[0, 3, 1, 2]),
        *(call("Concat", X, POSITIVE, sample(*SHAPE), axis=axis) for axis in (0, 1, -1)),
        call("Concat", sample(1, 2, 8), ROWS, axis=1),
        call("Concat", MAPS, MAPS, axis=1),
        call("Split", X, [2, 1], axis=1, output_count=2),
        call("Split", MAPS, output_count=3),
        call("Slice", X, [1, 0], [INT64_MAX, INT64_MAX], [2, 3], [2, 2]),
        call("Slice", X, [-1], [-INT64_MAX], [1], [-1]),
        call("Slice", ROWS, [0, 2], [1, -3]),
        call("Slice", ROWS, [1], [17], [1], [3]),
        call("Pad", X, [0, 0, 1, 2, 0, 1, 0, 1], 2.0),
        call("Pad", X, [0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"),
        call("Tile", ROWS, [2, 1, 3]),
        call("Expand", X, [2, 1, 1, 1, 8]),
        call("Gather", X, [[2, -1]], axis=2),
        call("Gather", sample(5, 2), call("Mod", INTEGERS, 5)),
        call("GatherElements", ROWS, RNG.integers(-18, 18, (1, 4, 5)), axis=1),
        call("TopK", ROWS, [3], axis=1, largest=0, output_count=2),
        call("Add", X, call("Constant", value=numpy_helper.from_array(np.float32([1.5])))),
        call("Add", X, call("Constant", value_float=1.5)),
        call("Reshape", X, call("Constant", value_ints=[-1, 4])),
        call("Add", X, call("ConstantOfShape", call("Shape", X))),
        call("Add", X, call("Range", 1.0, 5.0, 0.5)),
    ],
    20: [
        call("Mish", X),
        call("Gelu", X),
        call("Gelu", X, approximate="tanh"),
        call("Split", X, axis=3, num_outputs=3, output_count=3),
        call("ReduceMax", X, [1]),
        call("Pad", X, [1, 2], "", [-1]),
    ],
    24: [call("Swish", X), call("Swish", X, alpha=1.7)],
}
CASES = [
    pytest.param(node, opset, id=f"{node.op_type}-{opset}-{index}")
    for opset, nodes in CASES_BY_OPSET.items()
    for index, node in enumerate(nodes)
]


@pytest.mark.parametrize(("node", "opset"), CASES)
def test_operator_matches_onnxruntime_at_dynamic_batch_size(node, opset):
    model = build_model(node, opset)
    signature = [tf.TensorSpec([None, *IMAGES.shape[1:]])]
    outputs = tf.function(convert_model(model).call, signature, autograph=False)(IMAGES)
    expected_outputs = run_onnxruntime(model, to_channels_first(IMAGES))
    for output, expected in zip(outputs, expected_outputs, strict=True):
        expected = expected[:, 0] if expected.shape[1:2] == (1,) else expected
        np.testing.assert_allclose(output, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_cases_cover_every_operator():
    models = (build_model(*case.values) for case in CASES)
    assert {node.op_type for model in models for node in model.graph.node} == set(OPERATORS)


def test_shape_arithmetic_is_folded():
    shape = call("Concat", call("Shape", X, end=2), [-1], axis=0)
    plan = convert_model(build_model(call("Reshape", X, shape))).get_plan(SHAPE[2:])
    assert [node.op_type for node in plan.nodes] == ["Reshape"]


HUGE = [1, 3, 10**6, 10**6]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (call("Celu", call("Hardmax", X)), "unsupported operators 'Celu', 'Hardmax'"),
        (call("Relu", X, domain="custom"), "unsupported operators 'custom.Relu'"),
        (call("QuantizeLinear", X, 1.0), "use the floating-point model"),
        (call("NonMaxSuppression", ROWS, X), r"`outputs`, such as \['Reshape_0_0', 'images'\]"),
        (call("Resize", X, "", [1.0, 1, 2, 2], mode="cubic"), "Resize node .* has mode='cubic'"),
        (call("Reshape", X, INTEGERS), "depends on the image"),
        (call("Reshape", X, [7, -1]), r"Reshape node .* invalid for inputs of shapes \[\[1, 3, 6"),
        (call("Conv", X, sample(4, 2, 1, 1)), "Conv node .* is invalid"),
        (call("Concat", X, X), "Concat node .* is invalid"),
        (call("Relu", "missing"), "reads 'missing', which no earlier node computes"),
        (call("Tile", X, HUGE), "over the limit of 268,435,456 elements"),
        (call("Resize", X, "", "", HUGE), "over the limit"),
        (call("Add", X, call("ConstantOfShape", HUGE)), "over the limit"),
        (call("Add", X, call("Expand", 1.0, HUGE)), "over the limit"),
        (call("Add", X, call("Range", 0.0, 1e12, 1.0)), "over the limit"),
        (call("Add", X, call("Tile", [1.0], [2**28])), "elements of constants in total"),
    ],
    ids=lambda value: value.op_type if isinstance(value, Call) else "",
)
def test_invalid_graph_raises_user_error(node, message):
    with pytest.raises(UserError, match=f"test.onnx.*{message}"):
        convert_model(build_model(node)).get_plan(SHAPE[2:])
