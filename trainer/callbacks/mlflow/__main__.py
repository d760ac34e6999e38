"""The child process of `Tracker`."""

import os

from trainer.process.children import serve

if __name__ == "__main__":
    # MLflow's client prints the server's address, password and all.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "false"
    os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
    # Its retries would also repeat a request that may have arrived, and so store a value twice.
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"

    from trainer.callbacks.mlflow.sender import Sender

    serve(Sender().answer)
