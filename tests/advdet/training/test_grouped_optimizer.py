import keras
import numpy as np
import pytest

from advdet.training.grouped_optimizer import GroupedOptimizer, StackedVariable
from advdet.training.lr_schedules import OneCycleSchedule
from advdet.training.optimizers import OPTIMIZERS

VARIABLE_SHAPES = [
    ("kernel", (3, 3, 2, 4)),
    ("bias", (4,)),
    ("other", (4,)),
    ("kernel", (3, 3, 2, 4)),
    ("bias", (4,)),
    ("kernel", (1, 1, 4, 3)),
]


@pytest.mark.parametrize("create_optimizer", OPTIMIZERS.values())
def test_grouped_optimizer_matches_per_variable_updates(create_optimizer):
    """Checkpoints store the state in the order of the reference optimizer's variables."""
    rng = np.random.default_rng(0)
    initial_values = [(name, rng.normal(size=shape).astype("f")) for name, shape in VARIABLE_SHAPES]
    variables = [keras.Variable(value, name=name) for name, value in initial_values]
    optimizer = GroupedOptimizer(variables, create_optimizer(OneCycleSchedule(0.1, 3), 0.1))
    reference_variables = [StackedVariable(x[None], name=name) for name, x in initial_values]
    reference = create_optimizer(OneCycleSchedule(0.1, 3), 0.1)
    reference.exclude_from_weight_decay(var_names=["bias"])
    for _ in range(3):
        gradients = [rng.normal(size=shape).astype("f") for _, shape in VARIABLE_SHAPES]
        optimizer.apply_gradients(optimizer.groups.stack_values(gradients))
        reference.apply([gradient[None] for gradient in gradients], reference_variables)
    for actual, expected in zip(
        variables + optimizer.get_state(), reference_variables + reference.variables, strict=True
    ):
        np.testing.assert_allclose(
            actual.numpy().ravel(), expected.numpy().ravel(), rtol=1e-4, atol=1e-5
        )
