"""The child process of `Tracker`."""

import os

from trainer.process.children import serve

if __name__ == "__main__":
    # What the client says of its own progress would break into the run's.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.environ["WANDB_ERROR_REPORTING"] = "false"

    from trainer.callbacks.wandb.sender import Sender

    serve(Sender().answer)
