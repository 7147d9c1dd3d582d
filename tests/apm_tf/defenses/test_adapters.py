import pytest

from apm_tf.defenses.adapters import NumPyDefense, TensorFlowDefense


@pytest.mark.parametrize("adapter_type", [NumPyDefense, TensorFlowDefense])
def test_defense_adapter_stores_optional_name(adapter_type):
    assert adapter_type(abs).name is None
    assert adapter_type(abs, name="median filter").name == "median filter"
