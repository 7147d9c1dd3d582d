"""The experiments of `run_experiments.sh`, as graphs of `apm-tf` and `fusion-tf` commands.

Listing and printing them needs only the standard library, so both work before installation.
"""
