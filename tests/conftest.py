import gc
import os
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Optimizing machine code takes longer than the few steps that a test runs with XLA.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Hugging Face's cache stays where it is, and file hashes go to a directory of the test run.
os.environ.setdefault(
    "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "huggingface")
)
CACHE_DIRECTORY = tempfile.TemporaryDirectory(prefix="advdet-test-cache-")
os.environ["XDG_CACHE_HOME"] = CACHE_DIRECTORY.name

import keras
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, settings
from workers import start_workers  # noqa: F401, a fixture

from advdet.runtime import distribute
from apm_tf import cli as apm_cli
from fusion_tf import cli as fusion_cli

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# Whole tracebacks, and one wrapper less around every operation.
tf.debugging.disable_traceback_filtering()
keras.config.disable_traceback_filtering()

# Logical devices can be set up only once in a process, before TensorFlow runs anything.
TWO_REPLICAS = distribute.create_distributed_context("mirrored:2")


def pytest_collection_finish():
    """Imported modules never become garbage, so `release_traced_graphs` need not walk them."""
    gc.freeze()


@pytest.fixture(autouse=True)
def configure_graph_optimizer(request):
    """It takes longer than most tests' few steps. Tests on real data, or marked for it, keep it."""
    uses_real_data = "data_directory" in request.fixturenames
    is_enabled = uses_real_data or request.node.get_closest_marker("optimized")
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not is_enabled})


@pytest.fixture(autouse=True, scope="module")
def release_traced_graphs():
    """A graph is a reference cycle, and Python's collector does not see the size of its weights."""
    yield
    gc.collect()


@pytest.fixture(scope="session")
def two_replicas():
    return TWO_REPLICAS


@pytest.fixture(scope="session")
def data_directory():
    """The real weights and images. Where ADVDET_DATA is set, a missing file fails the test."""
    if not os.environ.get("ADVDET_DATA"):
        pytest.skip("needs real weights and images: set ADVDET_DATA (docs/development.md)")
    return Path(os.environ["ADVDET_DATA"])


@pytest.fixture
def compiled_names(monkeypatch):
    """A list that receives the name of each function that is traced for XLA."""
    names, tf_function = [], tf.function

    def record_function(python_function=None, *args, **options):
        if python_function and options.get("jit_compile"):
            names.append(python_function.__name__)
        return tf_function(python_function, *args, **options)

    monkeypatch.setattr(tf, "function", record_function)
    return names


@pytest.fixture
def simulate_gpu(compiled_names, monkeypatch):
    """A function that switches the GPU path on, and returns `compiled_names`."""

    def enable_gpu_path():
        monkeypatch.setattr(distribute, "has_accelerator", lambda: True)
        return compiled_names

    return enable_gpu_path


def build_runner(program, capsys):
    """Return a function that runs a command in this process and returns its standard error.

    Training is traced for each replica, so a test that is not about them says `--strategy=single`.
    """

    def run_command(*arguments, status=0):
        capsys.readouterr()
        actual_status = program.run([str(argument) for argument in arguments])
        errors = capsys.readouterr().err
        assert actual_status == status, errors
        return errors

    return run_command


@pytest.fixture
def apm(capsys):
    return build_runner(apm_cli.PROGRAM, capsys)


@pytest.fixture
def fusion(capsys):
    return build_runner(fusion_cli.PROGRAM, capsys)
