"""The pipelines behind the Python API and the commands."""
