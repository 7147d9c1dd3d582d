import json
import shutil

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

from advdet.errors import UserError
from apm_tf.detectors.registry import load_detector


@pytest.mark.slow
def test_pretrained_detr_finds_dog_without_data_directory(
    apm, data_directory, tmp_path, monkeypatch
):
    """Downloads 167 MB. The image is padded, and LGS dims the padding's edge."""
    shutil.copy(data_directory / "darknet/dog.jpg", tmp_path)
    monkeypatch.setenv("ADVDET_DATA", str(tmp_path / "empty"))
    flags = (
        "--detector=detr",
        "--image_size=416",
        "--defense=lgs",
        f"--data=images:{tmp_path}/dog.jpg",
    )
    apm("detect", *flags, f"--out={tmp_path}/out")
    best = {
        d["category"]: d for d in json.loads((tmp_path / "out/detections.json").read_text())[::-1]
    }
    assert min(best[name]["score"] for name in ("dog", "bicycle")) > 0.95
    np.testing.assert_allclose(best["dog"]["bbox"], [130, 220, 182, 322], atol=15)
    assert not (tmp_path / "empty").exists()


def test_load_detr_rejects_other_weights(tmp_path):
    path = tmp_path / "other.safetensors"
    save_file({"weight": np.zeros(1)}, path)
    with pytest.raises(UserError, match=r"lacks 'model\.backbone"):
        load_detector("detr", str(path))


@pytest.mark.slow
def test_load_detr_reports_failed_download_and_wrong_checksum(tmp_path, monkeypatch):
    path = tmp_path / "other.safetensors"
    path.write_bytes(b"other")

    def raise_connection_error(*_):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    for cached, cause in (None, "Could not download"), (path, "wrong checksum"):
        monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, c=cached: c)
        with pytest.raises(UserError, match=f"{cause}.*--weights=FILE"):
            load_detector("detr")
