"""The child process of `operations.perform`."""

from trainer.checkpoint.mirror.operations import answer
from trainer.process.children import serve

if __name__ == "__main__":
    serve(answer)
