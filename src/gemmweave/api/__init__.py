"""What users call: `fuse`, `load`, and the objects that they return."""
