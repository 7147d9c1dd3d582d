"""Small ONNX models with the structure of real exports."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from advdet.nn.onnx.graph import OnnxGraph
from advdet.nn.onnx.network import OnnxNetwork

CLASS_NAMES = ("car", "pedestrian", "cyclist")
STRIDES = (8, 16, 32)
SIDE = 64
SELECTED_COUNT = 20
NMS_IOU, NMS_SCORE = 0.3, 0.52


class ModelBuilder:
    """Adds nodes whose inputs are tensor names, or arrays that become initializers."""

    def __init__(self, opset=17, seed=0):
        self.opset, self.rng = opset, np.random.default_rng(seed)
        self.nodes, self.initializers = [], []

    def add_initializer(self, value, name=None):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        name = name or f"constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def add(self, op_type, *inputs, output_count=1, **attributes):
        names = [x if isinstance(x, str) else self.add_initializer(x) for x in inputs]
        outputs = [f"{op_type}_{len(self.nodes)}_{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(op_type, names, outputs, **attributes))
        return outputs[0] if output_count == 1 else outputs

    def add_conv(self, x, channels, filters, size=1, stride=1, groups=1, gain=1.5, swish=True):
        shape = filters, channels // groups, size, size
        kernel = self.rng.normal(0, gain / np.sqrt(np.prod(shape[1:])), shape)
        prefix = f"model/{len(self.nodes)}"
        x = self.add(
            "Conv",
            x,
            self.add_initializer(kernel, f"{prefix}.weight"),
            self.add_initializer(self.rng.normal(0, 0.1, filters), f"onnx::{prefix}.bias"),
            strides=[stride] * 2,
            pads=[size // 2] * 4,
            group=groups,
        )
        return self.add("Mul", x, self.add("Sigmoid", x)) if swish else x

    def build_model(self, outputs, input_shape=(1, 3, SIDE, SIDE), metadata=None):
        graph = helper.make_graph(
            self.nodes,
            "test",
            [helper.make_tensor_value_info("images", TensorProto.FLOAT, input_shape)],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            self.initializers,
        )
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        helper.set_model_props(model, metadata or {})
        return model


def convert_model(model):
    return OnnxNetwork(OnnxGraph.from_model(model, "test.onnx")).freeze()


def run_onnxruntime(model, inputs):
    """Run a model or a file on each of `inputs` alone, and return each output as [B, *shape]."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    rows = [session.run(None, {"images": np.ascontiguousarray(x[None])}) for x in inputs]
    return [np.stack(outputs) for outputs in zip(*rows, strict=True)]


def to_channels_first(images):
    return np.transpose(images, [0, 3, 1, 2])


def add_feature_rows(net, field_count, first_gain=3.0):
    """Add a backbone and a head for three strides, and return [1, field_count, N]."""
    x = net.add_conv(net.add_conv("images", 3, 8, 3, 2, gain=first_gain), 8, 8, 3, 2)
    x = net.add("Add", x, net.add_conv(x, 8, 8, 3, groups=8))
    rows = []
    for _ in STRIDES:
        x = net.add_conv(x, 8, 8, 3, 2)
        pooled = net.add("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
        fields = net.add_conv(net.add("Concat", x, pooled, axis=1), 16, field_count, swish=False)
        rows.append(net.add("Reshape", fields, [1, field_count, -1]))
    return net.add("Concat", *rows, axis=-1)


def build_anchor_grid(side=SIDE):
    """Return the cells' column and row [1, 2, N], and their strides [1, N]."""
    cells = [
        (column, row, stride)
        for stride in STRIDES
        for row in range(side // stride)
        for column in range(side // stride)
    ]
    cells = np.array(cells, np.float32).T
    return cells[None, :2], cells[None, 2]


def build_yolox_model(is_dynamic=False, is_decoded=False):
    net = ModelBuilder(opset=13)
    rows = add_feature_rows(net, 5 + len(CLASS_NAMES), first_gain=3 / 255)
    offsets, sizes, logits = net.add("Split", rows, [2, 2, 4], axis=1, output_count=3)
    if is_decoded:
        cells, strides = build_anchor_grid()
        offsets = net.add("Mul", net.add("Add", offsets, cells), strides)
        sizes = net.add("Mul", net.add("Exp", sizes), strides)
    fields = net.add("Concat", offsets, sizes, net.add("Sigmoid", logits), axis=1)
    shape = ("batch", 3, "height", "width") if is_dynamic else (1, 3, SIDE, SIDE)
    return net.build_model([net.add("Transpose", fields, perm=[0, 2, 1])], shape)


def build_ultralytics_model(version="v8", seed=0, **metadata):
    """`version` is v5, v8, top-k (as YOLO26), nms or nms-center (as `nms=True`)."""
    net, class_count = ModelBuilder(seed=seed), len(CLASS_NAMES)
    score_count = class_count + (version == "v5")
    rows = add_feature_rows(net, 16 + score_count)
    bins, logits = net.add("Split", rows, [16, score_count], axis=1, output_count=2)
    bins = net.add("Transpose", net.add("Reshape", bins, [1, 4, 4, -1]), perm=[0, 2, 1, 3])
    dfl_weight = net.add_initializer(np.arange(4.0).reshape(1, 4, 1, 1), "model.dfl.conv.weight")
    distances = net.add("Conv", net.add("Softmax", bins, axis=1), dfl_weight)
    before, after = net.add(
        "Split", net.add("Reshape", distances, [1, 4, -1]), axis=1, output_count=2
    )
    cells, strides = build_anchor_grid()
    first, second = net.add("Sub", cells + 0.5, before), net.add("Add", cells + 0.5, after)
    if version not in ("top-k", "nms"):
        center = net.add("Div", net.add("Add", first, second), 2.0)
        first, second = center, net.add("Sub", second, first)
    boxes = net.add("Mul", net.add("Concat", first, second, axis=1), strides)
    output = net.add("Concat", boxes, net.add("Sigmoid", logits), axis=1)
    if version != "v8":
        output = net.add("Transpose", output, perm=[0, 2, 1])
    if version not in ("v5", "v8"):
        boxes, scores = net.add("Split", output, [4, class_count], axis=-1, output_count=2)
        if version == "nms-center":
            corners = np.kron([[1, 1], [-0.5, 0.5]], np.eye(2))
            boxes = net.add("MatMul", boxes, corners)
        output = (add_top_k if version == "top-k" else add_nms)(net, boxes, scores)
    names = str(dict(enumerate(CLASS_NAMES)))
    defaults = {"names": names, "stride": "32", "imgsz": str([SIDE, SIDE]), "task": "detect"}
    return net.build_model([output], metadata=defaults | metadata)


def add_top_k(net, boxes, scores):
    """Add YOLO26's selection: the best boxes, and then the best pairs of those and a class."""
    class_count = len(CLASS_NAMES)
    best_scores = net.add("ReduceMax", scores, axes=[-1], keepdims=0)
    rows = net.add("TopK", best_scores, [SELECTED_COUNT], output_count=2)[1]
    rows = net.add("Unsqueeze", rows, [-1])
    scores = net.add("GatherElements", scores, net.add("Tile", rows, [1, 1, class_count]), axis=1)
    scores, pairs = net.add("TopK", net.add("Flatten", scores), [SELECTED_COUNT], output_count=2)
    rows = net.add("Gather", net.add("Flatten", rows, axis=2), net.add("Div", pairs, class_count))
    boxes = net.add("GatherElements", boxes, net.add("Tile", rows, [1, 1, 4]), axis=1)
    labels = net.add("Cast", net.add("Mod", pairs, class_count), to=TensorProto.FLOAT)
    columns = (net.add("Unsqueeze", x, [-1]) for x in (scores, labels))
    return net.add("Concat", boxes, *columns, axis=-1)


def add_nms(net, boxes, scores):
    """Add a score filter and NMS on the best classes, whose boxes are offset from each other."""
    labels = net.add("Cast", net.add("ArgMax", scores, axis=-1), to=TensorProto.FLOAT)
    scores = net.add("ReduceMax", scores, axes=[-1])
    rows = net.add("Squeeze", net.add("Concat", boxes, scores, labels, axis=-1), [0])
    is_kept = net.add("Greater", net.add("Reshape", scores, [-1]), NMS_SCORE)
    rows = net.add("Compress", rows, is_kept, axis=0)
    boxes, scores, labels = net.add("Split", rows, [4, 1, 1], axis=1, output_count=3)
    boxes = net.add("Unsqueeze", net.add("Add", boxes, net.add("Mul", labels, 1000.0)), [0])
    scores = net.add("Reshape", scores, [1, 1, -1])
    kept = net.add("NonMaxSuppression", boxes, scores, [1000], [NMS_IOU])
    return net.add("Unsqueeze", net.add("Gather", rows, net.add("Gather", kept, 2, axis=1)), [0])


def save_model(model, directory, name="model.onnx"):
    onnx.save(model, directory / name)
    return directory / name
