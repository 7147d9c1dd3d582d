"""One distributed update: sharding, `strategy.run`, gradient reduction and the optimizer."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from advdet.data.training_loader import BatchLoader
from advdet.errors import UserError
from advdet.runtime.compilation import TraceOptions, jit_compile_on_accelerator, trace_for_replicas
from advdet.runtime.distribute import DistributedContext
from advdet.runtime.graph_optimizer import limit_optimizer_passes
from advdet.training.grouped_optimizer import GroupedOptimizer, VariableGroups
from advdet.training.perturbation_replay import PerturbationBuffer, ReplayBatch, ReplayResult
from advdet.training.phase import LossTerms, TrainingPhase

MAX_GRADIENT_NORM = 10.0


class ReplicaShard(NamedTuple):
    """One replica's part of a step's batch."""

    batches: list[Any]  # one batch; with replay, the replayed batch and the fresh batch
    example_weights: np.ndarray  # [B]: 1 / batch_size, or 0 for padding
    positions: np.ndarray  # [B]: step * batch_size + index in the batch


class _ReplicaResult(NamedTuple):
    """The values that are summed over the replicas and their passes."""

    loss_terms: LossTerms  # scalars
    stacked_gradients: list[tf.Tensor]
    stacked_statistics: list[tf.Tensor]  # the new values of the batch norm variables


class TrainStep:
    """The optimizer and the compiled update of one phase.

    Args:
        phase: What to minimize.
        loader: The run's loader, before `phase.wrap_loader`.
        context: The strategy in whose scope the phase's variables were created.
        batch_size: The number of examples per update, over all replicas.
        weight_decay: Passed to `phase.optimizer`.
        trace_options: Bound while each replica's computation is traced.
        micro_batch_size: The most examples in one pass of a replica. None sets no limit.

    Attributes:
        state: The variables to checkpoint, in the order of the file format.
    """

    def __init__(
        self,
        phase: TrainingPhase,
        loader: BatchLoader,
        context: DistributedContext,
        *,
        batch_size: int,
        weight_decay: float,
        trace_options: TraceOptions,
        micro_batch_size: int | None = None,
    ) -> None:
        self._phase, self._loader, self._context = phase, phase.wrap_loader(loader), context
        self._batch_size, self._trace_options = batch_size, trace_options
        self._local_replica_count = context.strategy.num_replicas_in_sync // context.worker_count
        shard_size = -(-batch_size // context.strategy.num_replicas_in_sync)
        self._pass_count = -(-shard_size // (micro_batch_size or shard_size))
        self._pass_size = -(-shard_size // self._pass_count)
        lr_schedule = phase.lr_schedule(phase.learning_rate, phase.steps)
        with tf.device(context.evaluation_devices[0]):
            optimizer = phase.optimizer(lr_schedule, weight_decay)
            self._optimizer = GroupedOptimizer(phase.variables, optimizer)
        self._statistic_groups = VariableGroups(phase.batch_norm_variables)
        self.state = [*phase.variables, *phase.batch_norm_variables, *self._optimizer.get_state()]

        input_spec, per_example_spec = self._loader.signature, tf.TensorSpec([None])
        self._buffer = None
        if phase.replay:
            self._buffer = PerturbationBuffer(phase.replay, batch_size)
            self.state.append(self._buffer.offsets)
            offsets_spec = tf.TensorSpec([None, *phase.replay.shape])
            input_spec = ReplayBatch(input_spec, input_spec, offsets_spec, per_example_spec)
        self._replica_signature = input_spec, per_example_spec
        signature = [[self._replica_signature] * self._local_replica_count]
        self._compiled_update = tf.function(self._update_variables, signature, autograph=False)

    def load_shards(self, step_index: int) -> list[ReplicaShard]:
        """Load this worker's shards of the step `step_index`, which counts from 0.

        All shards have equal size. Padding repeats an example with a weight of 0.
        """
        shard_size = self._pass_count * self._pass_size
        indices = np.arange(self._local_replica_count * shard_size).reshape(-1, shard_size)
        indices += self._context.worker_index * indices.size
        positions = step_index * self._batch_size + indices % self._batch_size
        weights = ((indices < self._batch_size) / self._batch_size).astype(np.float32)
        with ThreadPoolExecutor(len(positions), thread_name_prefix="shard") as executor:
            batches = executor.map(self._load_batches, positions)
        return list(map(ReplicaShard, batches, weights, positions, strict=True))

    def run_update(self, shards: list[ReplicaShard], step_index: int) -> dict[str, float]:
        """Update the variables once.

        Args:
            shards: The result of `load_shards(step_index)`.
            step_index: Counts from 0.

        Returns:
            Each loss term's mean over the batch.

        Raises:
            UserError: The loss or its gradient is not finite.
        """
        arguments = [(self._build_inputs(shard), shard.example_weights) for shard in shards]
        with limit_optimizer_passes():
            loss_terms, gradient_norm, offsets = self._compiled_update(arguments)
        if not np.isfinite([gradient_norm, *loss_terms.values()]).all():
            raise UserError(
                f"The loss is not finite at step {step_index + 1}; "
                "lower --learning_rate and use a new --out."
            )
        if self._buffer:
            positions = step_index * self._batch_size + np.arange(self._batch_size)
            self._buffer.store_offsets(positions, offsets[: self._batch_size])
        return {name: float(value) for name, value in loss_terms.items()}

    def _load_batches(self, positions: np.ndarray) -> list[Any]:
        index_rows = self._buffer.get_example_indices(positions) if self._buffer else [positions]
        return [self._loader.load_batch(indices.tolist()) for indices in index_rows]

    def _build_inputs(self, shard: ReplicaShard) -> Any:
        """Return the argument of `prepare_inputs`. Offsets cannot be prefetched, as they change."""
        if self._buffer:
            return self._buffer.build_batch(shard.batches[0], shard.batches[1], shard.positions)
        return shard.batches[0]

    def _update_variables(
        self, replica_arguments: list[tuple[Any, tf.Tensor]]
    ) -> tuple[LossTerms, tf.Tensor, tf.Tensor | None]:
        """Return the loss terms, the gradient norm and, with replay, all replicas' offsets."""
        strategy = self._context.strategy
        compute_replica_result = trace_for_replicas(
            self._accumulate_passes if self._pass_count > 1 else self._compute_replica_result,
            *self._replica_signature,
            options=self._trace_options,
        )

        @tf.autograph.experimental.do_not_convert
        def run_replica(inputs: Any, weights: tf.Tensor) -> tuple[_ReplicaResult, tf.Tensor | None]:
            result, offsets = compute_replica_result(inputs, weights)
            if self._buffer:
                offsets = tf.distribute.get_replica_context().all_gather(offsets, 0)
            return _sum_over_replicas(result), offsets

        iterator = iter(replica_arguments)
        arguments = strategy.experimental_distribute_values_from_function(lambda _: next(iterator))
        sums, offsets = strategy.experimental_local_results(strategy.run(run_replica, arguments))[0]
        with tf.device(self._context.evaluation_devices[0]):
            # Clipping the sum, not each replica's part, makes results independent of their count.
            gradients, norm = tf.clip_by_global_norm(sums.stacked_gradients, MAX_GRADIENT_NORM)
            self._optimizer.apply_gradients(gradients)
            pass_count = strategy.num_replicas_in_sync * self._pass_count
            self._statistic_groups.assign_stacked(
                [total / pass_count for total in sums.stacked_statistics]
            )
        return sums.loss_terms, norm, offsets

    def _accumulate_passes(
        self, inputs: Any, example_weights: tf.Tensor
    ) -> tuple[_ReplicaResult, tf.Tensor | None]:
        """Sum the results of the micro-batches, in a loop that holds the activations of one.

        Each micro-batch has its own batch statistics, as if it were another replica's shard.
        """
        run_pass = tf.function(
            self._compute_replica_result, self._replica_signature, autograph=False
        ).get_concrete_function()

        def add_pass(
            index: tf.Tensor, sums: _ReplicaResult, offsets: tf.TensorArray
        ) -> tuple[tf.Tensor, _ReplicaResult, tf.TensorArray]:
            rows = slice(index * self._pass_size, (index + 1) * self._pass_size)
            arguments = tf.nest.map_structure(lambda x: x[rows], (inputs, example_weights))
            result, pass_offsets = run_pass(*arguments)
            if self._buffer:
                offsets = offsets.write(index, pass_offsets)
            return index + 1, tf.nest.map_structure(tf.add, sums, result), offsets

        zeros = tf.nest.map_structure(
            lambda tensor: tf.zeros(tensor.shape, tensor.dtype), run_pass.structured_outputs[0]
        )
        _, sums, offsets = tf.while_loop(
            lambda index, *_: index < self._pass_count,
            add_pass,
            (0, zeros, tf.TensorArray(tf.float32, self._pass_count)),
            parallel_iterations=1,
        )
        return sums, offsets.concat() if self._buffer else None

    def _compute_replica_result(
        self, inputs: Any, example_weights: tf.Tensor
    ) -> tuple[_ReplicaResult, tf.Tensor | None]:
        prepared = tf.nest.map_structure(tf.stop_gradient, self._phase.prepare_inputs(inputs))
        if self._buffer and not isinstance(prepared, ReplayResult):
            raise TypeError(
                f"Phase '{self._phase.name}' has a replay, so prepare_inputs must return a "
                f"ReplayResult; received {type(prepared).__name__}."
            )
        loss_inputs, offsets = prepared if self._buffer else (prepared, None)
        compute_gradients = (
            jit_compile_on_accelerator(self._compute_gradients)
            if self._phase.allow_xla
            else self._compute_gradients
        )
        return compute_gradients(loss_inputs, example_weights), offsets

    def _compute_gradients(self, loss_inputs: Any, example_weights: tf.Tensor) -> _ReplicaResult:
        variables = [variable.value for variable in self._phase.variables]
        # The scope records assignments instead of applying them, so replicas can average them.
        with (
            tf.GradientTape(watch_accessed_variables=False) as tape,
            keras.StatelessScope() as scope,
        ):
            tape.watch(variables)
            loss_terms = {
                name: tf.reduce_sum(term * example_weights)
                for name, term in self._phase.loss_fn(loss_inputs).items()
            }
            total_loss = tf.add_n(list(loss_terms.values()))
        gradients = tape.gradient(total_loss, variables, unconnected_gradients="zero")
        statistics = [
            scope.get_current_value(variable) for variable in self._phase.batch_norm_variables
        ]
        return _ReplicaResult(
            loss_terms,
            self._optimizer.groups.stack_values(gradients),
            self._statistic_groups.stack_values(statistics),
        )


def _sum_over_replicas(result: _ReplicaResult) -> _ReplicaResult:
    """All-reduce `result` as one flat vector, since each collective call has a fixed cost."""
    tensors = [tf.convert_to_tensor(value) for value in tf.nest.flatten(result)]
    vector = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
    total = tf.distribute.get_replica_context().all_reduce("sum", vector)
    segments = tf.split(total, [tensor.shape.num_elements() for tensor in tensors])
    sums = [
        tf.reshape(segment, tensor.shape) for segment, tensor in zip(segments, tensors, strict=True)
    ]
    return tf.nest.pack_sequence_as(result, sums)
