"""`fusion-tf`, also `python -m fusion_tf`."""

from fusion_tf.cli import PROGRAM


def main() -> None:
    PROGRAM.main()


if __name__ == "__main__":
    main()
