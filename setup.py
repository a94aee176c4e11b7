from pathlib import Path
from runpy import run_path

from setuptools import find_packages, setup

setup(
    name="normstack",
    version=run_path("normstack/__init__.py")["__version__"],
    description="Pretraining for very deep language models, with pluggable norm placement",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["normstack", "normstack.*"]),
    package_data={
        "normstack.configs": ["presets/*.yaml", "sweeps/*.yaml"],
        "normstack.analysis.report": ["*.html"],
        "normstack.launch": ["examples/*"],
    },
    entry_points={"console_scripts": ["normstack = normstack.launch.cli:main"]},
    install_requires=[
        "backports.zstd>=1.0; python_version < '3.14'",
        "deepspeed>=0.20.4,<0.21",  # parallel/zero.py relies on this minor version's internals
        "filelock>=3.13",
        "huggingface_hub>=1",
        "jinja2>=3.1",
        "matplotlib>=3.8",
        "megatron-core>=0.16",
        "numpy>=1.26",
        "protobuf>=4.25",  # reads a SentencePiece model's settings
        "psutil>=5.9",
        "pyarrow>=17",
        "pydantic>=2.7",
        "rich>=13",
        "ruamel.yaml>=0.18",
        "safetensors>=0.4",
        "sentencepiece>=0.2.2",
        "tensorboard>=2.20",
        "tokenizers>=0.22,<1",  # 1.0 has another interface, and transformers excludes it
        "torch>=2.11",
        "transformers>=5",
        "typer>=0.15",
    ],
    extras_require={
        # CUDA builds of torch bring their own Triton; CPU builds need it for the kernel tests.
        "dev": ["lm-eval[hf]>=0.4.13", "mypy", "pytest", "ruff", "triton>=3.6; sys_platform == 'linux'"],
    },
)
