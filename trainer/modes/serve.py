"""`mode=serve`: answer requests over HTTP with a trained model. The run is only read."""

from contextlib import closing
from pathlib import Path

from trainer.config.request import Request
from trainer.errors import EXIT_DONE, Problems, refuse
from trainer.extras import require
from trainer.inference.opening import open_run
from trainer.schema.checks import generation_keys
from trainer.wording import printable


def serve(request: Request) -> int:
    """Serve until a signal asks for a stop."""
    require("mode", "serve", "starlette", "uvicorn")
    from trainer.serving import server
    from trainer.serving.app import build_app
    from trainer.serving.batching import ModelThread
    from trainer.serving.pictures import picture_fields

    spec, problems = request.spec, Problems()
    token = server.read_token(spec.serve)
    with open_run(request) as run:
        for key in () if run.task.generates else generation_keys(request.composition.stack.origins):
            problems.add(key, "It is for a language model, and this one answers rows.")
        problems.raise_if_any()
        if spec.serve.folder and not picture_fields(run.preprocessing):
            raise refuse("serve.folder", "It is for pictures, and this model takes none.")
        name = Path(spec.run_dir or str(spec.weights)).name
        with closing(ModelThread()) as model_thread:
            app = build_app(run, name, token, model_thread)
            with server.listen(spec.serve) as listener:
                line = f"Serving {printable(run.description)} at {server.address_of(listener)}"
                server.serve_until_stopped(app, listener, lambda: print(line, flush=True))
    return EXIT_DONE
