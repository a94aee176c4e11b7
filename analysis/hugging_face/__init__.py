"""Models to and from Hugging Face transformers."""
