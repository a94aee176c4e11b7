"""The typed settings, their loader and the presets."""
