"""The command `kengine-ray`. It has no public names."""
