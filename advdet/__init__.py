"""The data, models, attacks, training and evaluation that `apm_tf` and `fusion_tf` share."""

__version__ = "0.6.0"
