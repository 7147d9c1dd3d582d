from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from advdet.errors import UserError
from apm_tf.config import EvaluateConfig, TrainConfig


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("limit", " 12", 12),
        ("limit", np.int64(12), 12),
        ("patch_aspect", np.float32(0.1), 0.1),
        ("threat", " Per_Image", "per_image"),
        ("patch_local", "FALSE", False),
        ("patch_local", 0, False),
        ("weights", Path("a/b.weights"), "a/b.weights"),
        ("attacks", "clean, pgd:3", ("clean", "pgd:3")),
        ("attacks", '"patch:a,b.png",noise', ("patch:a,b.png", "noise")),
        ("defenses", Path("runs/a"), ("runs/a",)),
        ("min_recall", "0.8", 0.8),
        ("min_recall", 80, 0.8),
        ("min_recall", "80%", 0.8),
        ("min_recall", "0.5%", 0.005),
        ("min_recall", 1, 1),
    ],
)
def test_option_converts_its_value(name, value, expected):
    assert getattr(EvaluateConfig(**{name: value}), name) == expected


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("limit", 0, "an integer of at least 1"),
        ("limit", "1.5", "an integer"),
        ("limit", 1.5, "an integer"),
        ("limit", "9" * 5000, "an integer"),
        ("seed", 2**31, r"an integer in \[0, 2,147,483,647\]"),
        ("patch_aspect", "nan", "a number"),
        ("threat", "all", "one of per_object, per_image"),
        ("patch_local", "maybe", "true or false"),
        ("weights", "a\n--seed=1", "a single line"),
        ("weights", ["a"], "text or a path"),
        ("min_ap50", 101, "a fraction"),
        ("min_ap50", "nan", "a fraction"),
        ("min_ap50", "0,8", "a fraction"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_option_names_the_flag_and_the_expected_value(name, value, expected):
    with pytest.raises(UserError, match=f"--{name} must be {expected}"):
        EvaluateConfig(**{name: value})


@given(
    st.lists(st.text('ab ,"=:', min_size=1).map(str.strip).filter(bool), max_size=3),
    st.floats(0, 10),
    st.booleans(),
)
def test_config_is_restored_from_its_flags(more_data, learning_rate, patch_local):
    config = TrainConfig(more_data=more_data, learning_rate=learning_rate, patch_local=patch_local)
    assert TrainConfig.from_keywords(config.to_flags()) == config


def test_flags_omit_what_cannot_change_a_result():
    config = EvaluateConfig(out="a", batch_size=3, strategy="single", min_ap50=0.5)
    assert config.to_flags() == EvaluateConfig().to_flags()


def test_unknown_keyword_suggests_the_closest_option():
    with pytest.raises(UserError, match=r"no option 'patch_sise'\. Did you mean patch_size\?"):
        EvaluateConfig.from_keywords({"patch_sise": 0.5})


def test_keywords_override_a_flagfile(tmp_path):
    (tmp_path / "a.flags").write_text(
        "\ufeff# a comment\r\n--limit=3\r\n\r\n--seed=4\r\n--nopatch_local"
    )
    config = EvaluateConfig.from_keywords({"flagfile": tmp_path / "a.flags", "seed": 5})
    assert (config.limit, config.seed, config.patch_local) == (3, 5, False)
