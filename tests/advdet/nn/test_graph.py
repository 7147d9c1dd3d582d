import pytest

from advdet.nn.graph import Add, GraphBuilder


def test_builder_rejects_inputs_of_different_strides():
    builder = GraphBuilder()
    with pytest.raises(ValueError, match="different sizes"):
        builder.add(Add((builder.add_conv(0, 3, 3, 2), 0)))


def test_size_multiple_is_least_common_multiple_of_strides():
    builder = GraphBuilder()
    graph = builder.build_graph(builder.add_conv(0, 3, 3, 2), builder.add_conv(0, 3, 3, 3))
    assert graph.size_multiple == 6
