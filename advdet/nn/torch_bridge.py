"""A PyTorch function as a differentiable TensorFlow operation.

PyTorch is optional, so import this module only where a user has supplied such a function.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

from advdet.errors import UserError
from advdet.nn.graph_model import compute_array_fingerprint
from advdet.runtime.distribute import MAX_CPU_REPLICAS
from advdet.runtime.gradients import custom_gradient

MAX_SAVED_PASSES = MAX_CPU_REPLICAS  # per call site: one for each evaluation thread

# Models need not be thread-safe, and PyTorch uses every core itself. The holder runs no TensorFlow
# operation, so it never waits for a thread that is blocked on this lock.
_TORCH_LOCK = threading.Lock()


class _ForwardPass(NamedTuple):
    inputs: Sequence[torch.Tensor]  # the differentiable arguments
    outputs: Sequence[torch.Tensor]


def convert_to_torch(value: Any) -> torch.Tensor:
    """Return `value` as a tensor. A tensor keeps its device and its autograd graph."""
    return torch.as_tensor(value)


def select_device(function: Callable[..., Any], device: Any) -> torch.device:
    """Return `device` or, if it is None, the device of a module's parameters, or else the CPU.

    Raises:
        UserError: `device` is invalid or unavailable.
    """
    if device is None:
        parameters = function.parameters() if isinstance(function, torch.nn.Module) else ()
        return next((parameter.device for parameter in parameters), torch.device("cpu"))
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise UserError(
            f"device={device!r} is invalid or unavailable; expected a PyTorch device of this "
            "machine, such as 'cpu' or 'cuda:0'."
        ) from error


class TorchBridge:
    """Runs a PyTorch function of images inside TensorFlow, with its first derivative.

    Args:
        subject: Starts each error message, such as "The detector".
        function: Maps float32 images [B, 3, H, W], and any further tensors, to a sequence of
            tensors.
        device: Where `function` receives its arguments.
        differentiable_count: The number of leading arguments that get a gradient. They are float32.
    """

    def __init__(
        self,
        subject: str,
        function: Callable[..., Sequence[torch.Tensor]],
        device: torch.device,
        differentiable_count: int = 1,
    ) -> None:
        self._subject, self._function, self._device = subject, function, device
        self._differentiable_count = differentiable_count

    def __call__(
        self,
        images: tf.Tensor,
        output_shapes: Sequence[Sequence[int | None]],
        *further_arguments: tf.Tensor,
    ) -> list[tf.Tensor]:
        """Apply the function to images [B, H, W, 3].

        Args:
            images: Transposed to [B, 3, H, W] for the function.
            output_shapes: The static shape that each output has in a traced graph.
            *further_arguments: Passed in their own layout.

        Returns:
            The function's outputs as float32, in their own layout.
        """
        call_site, count = _CallSite(self), self._differentiable_count

        @custom_gradient
        def apply_function(*arguments: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
            dtypes = [tf.int64] + [tf.float32] * len(output_shapes)
            pass_id, *outputs = tf.numpy_function(call_site.run_forward, arguments, dtypes)
            if not tf.executing_eagerly():
                for output, shape in zip(outputs, output_shapes, strict=True):
                    output.set_shape(shape)

            def run_backward(pass_id: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
                split = len(arguments)
                return call_site.run_backward(pass_id, arrays[:split], arrays[split:])

            def compute_gradients(*upstream: tf.Tensor) -> list[tf.Tensor | None]:
                call_site.should_save_passes = True
                inputs = [pass_id, *arguments, *map(tf.convert_to_tensor, upstream)]
                gradients = tf.nest.flatten(
                    tf.numpy_function(run_backward, inputs, [tf.float32] * count)
                )
                for gradient, argument in zip(gradients, arguments[:count], strict=True):
                    gradient.set_shape(argument.shape)
                return [*gradients, *[None] * (len(arguments) - count)]

            return outputs, compute_gradients

        return apply_function(tf.convert_to_tensor(images, tf.float32), *further_arguments)

    def run_forward(self, arguments: Sequence[np.ndarray], requires_grad: bool) -> _ForwardPass:
        """Call the function. The first argument is [B, H, W, 3]. The caller holds `_TORCH_LOCK`.

        Raises:
            UserError: The function calls a module that has weights and is in training mode.
        """
        thread_id = threading.get_ident()

        def reject_training_mode(module: torch.nn.Module, _: Any) -> None:
            if not module.training or threading.get_ident() != thread_id:
                return
            if any(True for _ in itertools.chain(module.parameters(), module.buffers())):
                raise UserError(
                    f"{self._subject}'s {type(module).__name__} is in training mode, which changes "
                    "outputs and batch norm statistics; call eval() on the model."
                )

        # A global hook finds the modules in a closure, and runs before they update any statistics.
        with (
            torch.nn.modules.module.register_module_forward_pre_hook(reject_training_mode),
            torch.inference_mode(False),
            torch.set_grad_enabled(requires_grad),
        ):
            count = self._differentiable_count
            images, *others = tensors = [
                torch.tensor(array, device=self._device, requires_grad=requires_grad and i < count)
                for i, array in enumerate(arguments)
            ]
            # The copies are not leaves, so the function may modify them in place.
            planes = images.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)
            outputs = self._function(planes, *(tensor.clone() for tensor in others))
            return _ForwardPass(tensors[:count], outputs)

    def has_gradient(
        self, *arguments: np.ndarray, output_index: int, argument_index: int = 0
    ) -> bool:
        """Return whether an output's autograd graph reaches an argument."""
        with _TORCH_LOCK:
            inputs, outputs = self.run_forward(arguments, requires_grad=True)
            if not (output := outputs[output_index]).requires_grad:
                return False
            source, upstream = inputs[argument_index], torch.ones_like(output)
            return torch.autograd.grad(output, source, upstream, allow_unused=True)[0] is not None

    def compute_fingerprint(self, *arguments: np.ndarray) -> str:
        """Hash the operators, scalars and weights that the function uses on `arguments`.

        Activations are not hashed, so floating-point noise has no effect.
        """
        with _TORCH_LOCK:
            self.run_forward(arguments, requires_grad=False)  # fills caches, such as anchor grids
            with _OperatorRecorder() as recorder:
                self.run_forward(arguments, requires_grad=False)
            return compute_array_fingerprint(recorder.iterate_arrays())


class _CallSite:
    """One use of a bridge, which keeps autograd graphs from the forward to the backward pass.

    In a TensorFlow graph, passes are saved only if the gradient has been traced. An eager call
    always saves its pass, which is freed with the tape. A pass that is missing is recomputed.
    """

    def __init__(self, bridge: TorchBridge) -> None:
        self.should_save_passes = tf.executing_eagerly()
        self._bridge = bridge
        self._saved_passes: dict[int, _ForwardPass] = {}
        self._pass_ids = itertools.count()

    def run_forward(self, *arguments: np.ndarray) -> list[Any]:
        """Return an identifier for `run_backward`, followed by the outputs."""
        with _TORCH_LOCK:
            pass_id = next(self._pass_ids)
            forward_pass = self._bridge.run_forward(arguments, self.should_save_passes)
            if self.should_save_passes:
                self._saved_passes[pass_id] = forward_pass
                self._saved_passes.pop(pass_id - MAX_SAVED_PASSES, None)
            return [np.int64(pass_id), *map(_convert_to_numpy, forward_pass.outputs)]

    def run_backward(
        self, pass_id: np.ndarray, arguments: Sequence[np.ndarray], upstream: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Return each differentiable argument's gradient. No parameter's `grad` is written."""
        with _TORCH_LOCK:
            saved_pass = self._saved_passes.pop(int(pass_id), None)
            inputs, outputs = saved_pass or self._bridge.run_forward(arguments, requires_grad=True)
            # An unused output is skipped: 0 times an infinite derivative would be NaN.
            pairs = [
                (output, torch.tensor(gradient).to(output))
                for output, gradient in zip(outputs, upstream, strict=True)
                if output.requires_grad and gradient.any()
            ]
            if not pairs:
                return [np.zeros(tensor.shape, np.float32) for tensor in inputs]
            used_outputs, gradients = zip(*pairs, strict=True)
            if len(arguments[0]) == 1:
                _make_batch_norm_gradients_contiguous(used_outputs)
            results = torch.autograd.grad(used_outputs, inputs, gradients, materialize_grads=True)
            return list(map(_convert_to_numpy, results))


def _make_batch_norm_gradients_contiguous(outputs: Sequence[torch.Tensor]) -> None:
    """Hook every batch norm in the autograd graph of `outputs`.

    For a batch of one on a CPU, PyTorch 2.16's batch norm silently returns a wrong input gradient
    if its upstream gradient is transposed, as after `flatten(2).transpose(1, 2)`.
    """
    pending, visited = [output.grad_fn for output in outputs], set()
    while pending:
        if (node := pending.pop()) is None or node in visited:
            continue
        visited.add(node)
        pending.extend(next_node for next_node, _ in node.next_functions)
        if "BatchNorm" in node.name():
            node.register_prehook(
                lambda gradients: tuple(x if x is None else x.contiguous() for x in gradients)
            )


def _convert_to_numpy(tensor: torch.Tensor) -> np.ndarray:
    # Always a copy, because TensorFlow may keep or overwrite the buffer.
    copy = tensor.detach().to(
        "cpu", torch.float32, copy=True, memory_format=torch.contiguous_format
    )
    return copy.numpy()


class _OperatorRecorder(TorchDispatchMode):
    """Records each operator, its scalar arguments, and the tensors that no operator produced."""

    def __init__(self) -> None:
        super().__init__()
        self._tokens: list[str] = []
        self._constants: list[torch.Tensor] = []
        self._seen_tensors = WeakTensorKeyDictionary()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._tokens.append(str(func))
        for argument in tf.nest.flatten([args, kwargs]):
            if isinstance(argument, int | float | str):
                self._tokens.append(repr(argument))
            elif isinstance(argument, torch.Tensor) and argument not in self._seen_tensors:
                self._seen_tensors[argument] = True
                self._constants.append(argument)
        result = func(*args, **(kwargs or {}))
        for output in tf.nest.flatten(result):
            if isinstance(output, torch.Tensor):
                self._seen_tensors[output] = True
        return result

    def iterate_arrays(self) -> Iterator[np.ndarray]:
        """Yield the recording as uint8 arrays."""
        yield np.frombuffer(" ".join(self._tokens).encode(), np.uint8)
        for tensor in self._constants:
            flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            yield flat.view(torch.uint8).numpy()
