"""DETR's network (Carion et al., 2020), and its weights as `transformers` names them."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from advdet.nn.graph import Add, GraphBuilder, LayerGraph, MaxPool, Relu
from advdet.nn.graph_model import GraphModel
from apm_tf.detectors.keras_state import isolate_keras_state

MODEL_WIDTH = 256
HEAD_COUNT = 8
FEEDFORWARD_WIDTH = 2048
LAYER_COUNT = 6  # in each of the encoder and the decoder
QUERY_COUNT = 100
STRIDE = 32
LOGIT_COUNT = 92  # COCO's ids, then "no object"
RESNET_50_BLOCK_COUNTS = (3, 4, 6, 3)
_BACKBONE_PREFIX = "model.backbone.conv_encoder.model"
_BATCH_NORM_NAMES = {
    "gamma": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "variance": "running_var",
}

type _NamedVariables = Iterator[tuple[keras.Variable, str]]


class AttentionInputs(NamedTuple):
    """A sequence of tokens, as the queries or the keys of attention."""

    values: tf.Tensor  # [B, N, MODEL_WIDTH]
    position_embedding: tf.Tensor
    bias: tf.Tensor  # added to the logits of attention to these tokens


def _build_backbone() -> tuple[LayerGraph, list[tuple[str, str | None]]]:
    """Build ResNet-50 and its projection, with the stored name of each convolution and norm."""
    builder, names = GraphBuilder(), list[tuple[str, str | None]]()

    def add_named_conv(name: str, norm: str, x: int, *shape: int, activation: str = "relu") -> int:
        names.append((f"{_BACKBONE_PREFIX}.{name}", f"{_BACKBONE_PREFIX}.{norm}"))
        return builder.add_conv(x, *shape, activation=activation)

    x = builder.add(MaxPool((add_named_conv("conv1", "bn1", 0, 64, 7, 2),), 3, 2, centred=True))
    for stage, block_count in enumerate(RESNET_50_BLOCK_COUNTS):
        for block_index in range(block_count):
            prefix, filters, skip = f"layer{stage + 1}.{block_index}", 64 << stage, x
            stride = 2 if stage and not block_index else 1
            if not block_index:
                skip = add_named_conv(
                    f"{prefix}.downsample.0",
                    f"{prefix}.downsample.1",
                    x,
                    4 * filters,
                    1,
                    stride,
                    activation="linear",
                )
            x = add_named_conv(f"{prefix}.conv1", f"{prefix}.bn1", x, filters, 1)
            x = add_named_conv(f"{prefix}.conv2", f"{prefix}.bn2", x, filters, 3, stride)
            x = add_named_conv(
                f"{prefix}.conv3", f"{prefix}.bn3", x, 4 * filters, 1, activation="linear"
            )
            x = builder.add(Relu((builder.add(Add((x, skip))),)))
    projected = builder.add_conv(x, MODEL_WIDTH, 1, batch_norm=False, activation="linear")
    return builder.build_graph(projected), [*names, ("model.input_projection", None)]


def _encode_positions(
    rows: int, columns: int, valid_size: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return sinusoidal embeddings [B, N, MODEL_WIDTH] and an attention bias [B, 1, 1, N].

    Cells outside `valid_size` [B, 2], the image's width and height in pixels, get no attention.
    """
    cells = tf.math.ceil(valid_size[:, None, ::-1] / STRIDE)
    positions = np.indices((rows, columns), np.float32).reshape(2, -1).T
    periods = 10_000 ** (np.arange(MODEL_WIDTH // 4, dtype=np.float32) / (MODEL_WIDTH // 4))
    angles = 2 * math.pi * ((positions + 1) / cells)[..., None] / periods
    embeddings = tf.reshape(
        tf.stack([tf.sin(angles), tf.cos(angles)], -1), [-1, rows * columns, MODEL_WIDTH]
    )
    is_inside = tf.reduce_all(positions < cells, -1)
    return embeddings, tf.where(is_inside, 0.0, -1e4)[:, None, None]


def _build_dense(input_width: int, output_width: int, activation: str | None = None) -> keras.Layer:
    layer = keras.layers.Dense(output_width, activation, dtype="float32")
    layer.build((None, input_width))
    return layer


def _build_layer_norm() -> keras.Layer:
    layer = keras.layers.LayerNormalization(epsilon=1e-5, dtype="float32")
    layer.build((None, None, MODEL_WIDTH))
    return layer


def _name_variables(layer: keras.Layer, name: str) -> _NamedVariables:
    return zip(layer.weights, (f"{name}.weight", f"{name}.bias"), strict=True)


class AttentionBlock(keras.layers.Layer):
    """Attention, residual sum and norm. Positions are added to queries and keys, not values."""

    def __init__(self) -> None:
        super().__init__(dtype="float32")
        self.projections = [_build_dense(MODEL_WIDTH, MODEL_WIDTH) for _ in range(4)]
        self.norm = _build_layer_norm()
        self.built = True

    def call(self, tokens: AttentionInputs, source: AttentionInputs) -> tf.Tensor:
        x = tokens.values
        *input_projections, output_projection = self.projections
        key_inputs = source.values + source.position_embedding
        inputs = x + tokens.position_embedding, key_inputs, source.values
        queries, keys, values = (
            tf.transpose(
                tf.reshape(project(y), [-1, y.shape[1], HEAD_COUNT, MODEL_WIDTH // HEAD_COUNT]),
                [0, 2, 1, 3],
            )
            for project, y in zip(input_projections, inputs, strict=True)
        )
        logits = tf.matmul(queries / math.sqrt(MODEL_WIDTH // HEAD_COUNT), keys, transpose_b=True)
        attended = tf.transpose(tf.nn.softmax(logits + source.bias) @ values, [0, 2, 1, 3])
        return self.norm(x + output_projection(tf.reshape(attended, [-1, *x.shape[1:]])))

    def iterate_named_variables(self, name: str) -> _NamedVariables:
        for layer, role in zip(self.projections, ("q", "k", "v", "out"), strict=True):
            yield from _name_variables(layer, f"{name}.{role}_proj")
        yield from _name_variables(self.norm, f"{name}_layer_norm")


class TransformerLayer(keras.layers.Layer):
    """An encoder layer or, with cross-attention to the encoder memory, a decoder layer."""

    def __init__(self, is_decoder: bool) -> None:
        super().__init__(dtype="float32")
        self.self_attention = AttentionBlock()
        self.cross_attention = AttentionBlock() if is_decoder else None
        self.expansion = _build_dense(MODEL_WIDTH, FEEDFORWARD_WIDTH, "relu")
        self.contraction = _build_dense(FEEDFORWARD_WIDTH, MODEL_WIDTH)
        self.norm = _build_layer_norm()
        self.built = True

    def call(self, tokens: AttentionInputs, memory: AttentionInputs | None = None) -> tf.Tensor:
        x = self.self_attention(tokens, tokens)
        if self.cross_attention:
            x = self.cross_attention(tokens._replace(values=x), memory)
        return self.norm(x + self.contraction(self.expansion(x)))

    def iterate_named_variables(self, name: str) -> _NamedVariables:
        yield from self.self_attention.iterate_named_variables(f"{name}.self_attn")
        if self.cross_attention:
            yield from self.cross_attention.iterate_named_variables(f"{name}.encoder_attn")
        for layer, suffix in (
            (self.expansion, "fc1"),
            (self.contraction, "fc2"),
            (self.norm, "final_layer_norm"),
        ):
            yield from _name_variables(layer, f"{name}.{suffix}")


class DetrNetwork(keras.Model):
    """The backbone, the transformer and the prediction heads, with random weights from `seed`."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__(dtype="float32")
        with isolate_keras_state(seed):
            self.backbone = GraphModel(_build_backbone()[0], seed)
            self.encoder = [TransformerLayer(is_decoder=False) for _ in range(LAYER_COUNT)]
            self.decoder = [TransformerLayer(is_decoder=True) for _ in range(LAYER_COUNT)]
            self.queries = self.add_weight(
                (QUERY_COUNT, MODEL_WIDTH), keras.initializers.RandomNormal(stddev=1)
            )
            self.norm, self.classifier = _build_layer_norm(), _build_dense(MODEL_WIDTH, LOGIT_COUNT)
            self.box_layers = [
                *(_build_dense(MODEL_WIDTH, MODEL_WIDTH, "relu") for _ in range(2)),
                _build_dense(MODEL_WIDTH, 4),
            ]
        self.built = True

    @property
    def transformer_weights(self) -> list[keras.Variable]:
        """The variables that `apply_transformer` reads."""
        backbone_ids = set(map(id, self.backbone.weights))
        return [variable for variable in self.weights if id(variable) not in backbone_ids]

    def apply_transformer(
        self, features: tf.Tensor, valid_size: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Predict classes and boxes from the backbone's output.

        Args:
            features: [B, h, w, MODEL_WIDTH].
            valid_size: [B, 2]: each image's width and height in pixels, without padding.

        Returns:
            Logits [B, QUERY_COUNT, LOGIT_COUNT], and boxes [B, QUERY_COUNT, 4] as center and size
            in fractions of `valid_size`.
        """
        _, rows, columns, _ = features.shape
        cells = tf.reshape(features, [-1, rows * columns, MODEL_WIDTH])
        memory = AttentionInputs(cells, *_encode_positions(rows, columns, valid_size))
        for layer in self.encoder:
            memory = memory._replace(values=layer(memory))
        x = tf.zeros([tf.shape(features)[0], QUERY_COUNT, MODEL_WIDTH])
        for layer in self.decoder:
            x = layer(AttentionInputs(x, tf.convert_to_tensor(self.queries), tf.zeros([])), memory)
        boxes = x = self.norm(x)
        for layer in self.box_layers:
            boxes = layer(boxes)
        return self.classifier(x), tf.sigmoid(boxes)

    def _iterate_named_variables(self) -> _NamedVariables:
        for block, (conv, norm) in zip(self.backbone.blocks, _build_backbone()[1], strict=True):
            yield block.kernel, f"{conv}.weight"
            if norm is None:
                yield block.bias, f"{conv}.bias"
            else:
                yield from (
                    (getattr(block, k), f"{norm}.{v}") for k, v in _BATCH_NORM_NAMES.items()
                )
        for prefix, layers in ("encoder", self.encoder), ("decoder", self.decoder):
            for index, layer in enumerate(layers):
                yield from layer.iterate_named_variables(f"model.{prefix}.layers.{index}")
        yield self.queries, "model.query_position_embeddings.weight"
        yield from _name_variables(self.norm, "model.decoder.layernorm")
        yield from _name_variables(self.classifier, "class_labels_classifier")
        for index, layer in enumerate(self.box_layers):
            yield from _name_variables(layer, f"bbox_predictor.layers.{index}")

    def assign_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Assign PyTorch's arrays by name. Their kernels are [outputs, inputs, ...]."""
        for variable, name in self._iterate_named_variables():
            array = arrays[name]
            if variable.name == "kernel":
                array = array.transpose(*range(2, array.ndim), 1, 0)
            variable.assign(array)
