"""The run folder, which is the truth, and the views of it: reports and MLflow."""
