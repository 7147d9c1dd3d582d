import runpy
from pathlib import Path

from setuptools import find_packages, setup

VERSION = runpy.run_path(str(Path(__file__).parent / "advdet" / "__init__.py"))["__version__"]

setup(
    name="advdet",
    version=VERSION,
    description="Attack an object detector, harden it, and learn how robust it is.",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires="==3.14.*",  # tensorflow has no build for 3.15
    packages=find_packages(include=["advdet*", "apm_tf*", "fusion_tf*"]),
    package_data={
        "advdet": ["py.typed", "assets/*", "configs/**/*.flags"],  # a link to the top folder
        "apm_tf": ["py.typed", "assets/*", "pretrained/*", "pretrained/certified/*"],
        "fusion_tf": ["py.typed", "assets/*"],
    },
    install_requires=[
        "absl-py>=2.1",
        "av>=14",
        "filelock>=3.13",
        "huggingface-hub>=0.25",
        "importlib-resources",  # tensorflow-datasets imports it without requiring it
        "jinja2>=3.1",
        "keras>=3.15,<3.16",  # 3.16.0 breaks the import of keras-cv
        "keras-cv>=0.9,<0.10",
        "matplotlib>=3.8",
        "numpy>=2.3,<2.6",  # 2.6.0 breaks the import of tensorflow
        "onnx>=1.20",
        "pillow>=11.3",
        "pooch>=1.8",
        "protobuf>=5",
        "pyarrow>=15",
        "pycocotools>=2.0.8",
        "pykdtree>=1.3",
        "pyyaml>=6",
        "rich>=13",
        "safetensors>=0.4",
        "scipy>=1.11",
        "tensorboard",  # tensorflow no longer installs it, and tf.summary.image needs it
        "tensorflow>=2.22,<2.23",
        "tensorflow-datasets>=4.9.10",
        "tf2onnx>=1.17",
    ],
    extras_require={
        "cuda": ["tensorflow[and-cuda]"],
        "hub": ["keras-hub>=0.32,<0.34"],  # 0.34 needs Keras 3.16
        "recipes": [  # what docs/pytorch.md imports
            "timm>=1",  # the backbone of facebook/detr-resnet-50
            "torchvision>=0.29",
            "transformers>=5.27",
            "ultralytics-opencv-headless>=8.4.190",  # `ultralytics` overwrites the headless cv2
        ],
        "torch": ["torch>=2.16"],
        "test": [
            "ai-edge-litert",
            "hypothesis",
            "import-linter",
            "mypy",
            "onnxruntime",
            "opencv-python-headless<5",  # 5.x dropped the Darknet reader
            "pytest",
            "pytest-xdist",
            "ruff",
            "types-PyYAML",
        ],
    },
    entry_points={
        "console_scripts": [
            "apm-tf=apm_tf.__main__:main",
            "fusion-tf=fusion_tf.__main__:main",
        ]
    },
)
