"""What people and other programs see of a run folder: the report, MLflow and the terminal."""
