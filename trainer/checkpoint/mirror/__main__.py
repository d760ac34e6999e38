"""The child process of `operations.perform`."""

from trainer.checkpoint.child import serve
from trainer.checkpoint.mirror.operations import answer

if __name__ == "__main__":
    serve(answer)
