"""MLflow runs and model versions, and the resolution of model references."""
