"""Pretraining for very deep language models."""

__version__ = "0.1.0"
