"""`apm-tf`, also `python -m apm_tf`."""

from apm_tf.cli import PROGRAM


def main() -> None:
    PROGRAM.main()


if __name__ == "__main__":
    main()
