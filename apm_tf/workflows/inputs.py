"""What every workflow does with its detector: defaults, fingerprints and record fields."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from advdet.data.batching import build_image_load_fn
from advdet.data.dataset import DetectionDataset
from advdet.runs.context import RunContext, open_run
from advdet.runs.manifest import is_format_1_run
from advdet.runtime.distribute import DistributedContext
from apm_tf.config import DetectorConfig, DetectorRunConfig
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.records import DefenseRecord

BLACK_BOX_SAMPLE_COUNT = 4


def keep_stored_resize_mode[ConfigT: DetectorConfig](config: ConfigT) -> ConfigT:
    """Return `config`, with the letterboxing of format 1 if it resumes such a run."""
    if config.resize is None and is_format_1_run(config):
        return replace(config, resize="letterbox")
    return config


def describe_setting(
    detector: DetectorHandle, dataset: DetectionDataset, precision: str
) -> DefenseRecord:
    """Return the record fields that identify the detector and the content of the data."""
    record: DefenseRecord = {
        "detector": detector.name,
        "weights": detector.fingerprint,
        "image_size": list(detector.image_size),
        "resize": detector.model.resize_mode,
        "data_fingerprint": dataset.compute_fingerprint(),
        "precision": precision,
    }
    if detector.black_box:
        record["surrogate"] = detector.black_box.surrogate
    return record


@contextmanager
def open_detector_run(
    config: DetectorRunConfig,
    distributed: DistributedContext,
    detector: DetectorHandle,
    dataset: DetectionDataset,
    fingerprints: Mapping[str, str],
    *,
    has_user_function: bool = False,
) -> Iterator[RunContext]:
    """Open a run whose manifest covers the detector, the dataset and further `fingerprints`.

    Args:
        has_user_function: A defense or an attack is a user's function.
    """
    model = detector.model
    fingerprints = {
        **fingerprints,
        "weights": detector.fingerprint,
        "resize_mode": model.resize_mode,
        "data": dataset.compute_fingerprint(),
    }
    if detector.black_box:  # its own fingerprint is of simulated scenes, where it may find nothing
        load_batch = build_image_load_fn(dataset, model.image_size, 0, model.resize_mode)
        batch, _ = load_batch(range(min(len(dataset), BLACK_BOX_SAMPLE_COUNT)))
        fingerprints["detections"] = detector.black_box.compute_fingerprint(batch.images)
    if has_user_function or detector.black_box:
        distributed = distributed.reserve_thread()
    runs_user_code = has_user_function or detector.runs_user_code
    with open_run(config, fingerprints, distributed, runs_user_code=runs_user_code) as run:
        yield run
