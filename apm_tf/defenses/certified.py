"""The defenses that wrap a detector in views, and the files of `train --method=certified`."""

import json
from dataclasses import dataclass
from pathlib import Path

from advdet.certification.ensemble import ViewEnsemble
from advdet.certification.merge import MergeRule
from advdet.certification.objectseeker import ObjectSeeker
from advdet.certification.views import ViewSet
from advdet.data.content_hashes import compute_bytes_hash
from advdet.detectors.base import TrainableDetector
from advdet.errors import UserError, wrap_parse_errors
from advdet.utils.file_io import read_text, write_text
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.detectors.registry import read_detector_file

VIEWS_FILE, VIEW_DETECTOR_FILE = "views.json", "view_detector.npz"
FORMAT = 1


@dataclass(frozen=True, eq=False)
class CertifiedDefense:
    """What `train --method=certified` makes for one detector.

    Attributes:
        view_detector: The distilled copy.
        detector_fingerprint: Of the detector that it was distilled from and calibrated with.
    """

    view_detector: TrainableDetector
    views: ViewSet
    rule: MergeRule
    detector_fingerprint: str

    def wrap_detector(self, detector: DetectorHandle) -> ViewEnsemble:
        """Return the defended detector, or raise `UserError` if `detector` is another one."""
        if (detector.fingerprint, detector.class_names) != (
            self.detector_fingerprint,
            self.view_detector.class_names,
        ):
            raise UserError(
                f"This certified defense was trained for another detector than {detector.name} "
                "(the bundled one is for yolo-fastest-xl). Train one from unlabeled images: apm-tf "
                f"train --method=certified --detector={detector.config.detector} --data=images:DIR "
                "--out=runs/certified, and then use --defense=runs/certified."
            )
        size = detector.image_size
        view_detector = self.view_detector.resize_input(size)
        return ViewEnsemble(detector.model, view_detector, self.views.to_pixels(size), self.rule)

    def compute_fingerprint(self) -> str:
        settings = compute_bytes_hash(repr((self.views, self.rule)).encode())
        return f"{self.view_detector.compute_fingerprint()}+{settings[:8]}"

    def save(self, directory: Path) -> None:
        """Write `VIEWS_FILE` last, so that a directory with it is complete."""
        self.view_detector.save(directory / VIEW_DETECTOR_FILE)
        fields = {
            "format": FORMAT,
            "detector": self.detector_fingerprint,
            "min_score": self.rule.min_score,
            "off_center_penalty": self.rule.off_center_penalty,
            "rectangles": self.views.rectangles,
        }
        write_text(directory / VIEWS_FILE, json.dumps(fields) + "\n")

    @staticmethod
    def load(directory: Path) -> CertifiedDefense:
        """Read what `save` wrote, or raise `UserError`."""
        path = directory / VIEWS_FILE
        with wrap_parse_errors(path, "the views of a certified defense"):
            fields = json.loads(read_text(path))
            if fields["format"] > FORMAT:
                raise UserError(f"{path} has format {fields['format']}; upgrade advdet to read it.")
            views = ViewSet(tuple(map(tuple, fields["rectangles"])))
            rule = MergeRule(fields["min_score"], fields["off_center_penalty"])
            fingerprint = fields["detector"]
        view_detector = read_detector_file(directory / VIEW_DETECTOR_FILE)
        return CertifiedDefense(view_detector, views, rule, fingerprint)


@dataclass(frozen=True)
class ObjectSeekerDefense:
    """`objectseeker:SCORE`, which needs no training."""

    min_score: float

    def wrap_detector(self, detector: DetectorHandle) -> ObjectSeeker:
        return ObjectSeeker.from_detector(detector.model, self.min_score)

    def compute_fingerprint(self) -> None:
        """Its name is all that defines it."""


type ViewDefense = CertifiedDefense | ObjectSeekerDefense
