"""From text files to the token batches of a step."""
