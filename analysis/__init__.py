"""What is done with a model or a run besides training it."""
