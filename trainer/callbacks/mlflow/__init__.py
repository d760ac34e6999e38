"""`callbacks.mlflow`. A child process talks to MLflow, so that no server can stall the run."""
