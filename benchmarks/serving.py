"""`mode=serve` under 32 clients, beside a plain FastAPI wrapper around `Run.predict`.

    python benchmarks/serving.py RUN_DIR ROWS.csv [--seconds 60]

Each client sends a row, waits for its answer, and sends the next. They share the machine with the
server. An answer counts as lost unless it is the one that `Run.predict` gives.
"""

import argparse
import asyncio
import csv
import json
import socket
import subprocess
import sys
import time
from itertools import islice

import psutil

import trainer

CLIENTS, ROWS = 32, 500
PLAIN = """
import sys, fastapi, trainer, uvicorn
run, app = trainer.load(sys.argv[1]), fastapi.FastAPI()

@app.post("/predict")
async def predict(body: dict):  # in the event loop, as threads make it slower
    return {"rows": run.predict(body["rows"])}

uvicorn.run(app, port=int(sys.argv[2]), log_level="warning")
"""


async def client(port: int, cases: list[tuple[bytes, object]], until: float) -> tuple[int, int]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    answered = lost = 0
    while time.monotonic() < until:
        body, expected = cases[answered % len(cases)]
        head = "POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        headers = (await reader.readuntil(b"\r\n\r\n")).lower()
        size = int(headers.partition(b"content-length:")[2].split()[0])
        rows = json.loads(await reader.readexactly(size)).get("rows", [{}])
        answered, lost = answered + 1, lost + (rows[0].get("prediction") != expected)
    writer.close()
    return answered, lost


async def load(port: int, cases: list[tuple[bytes, object]], seconds: float) -> tuple[int, int]:
    until = time.monotonic() + seconds
    counts = await asyncio.gather(*(client(port, cases[n::CLIENTS], until) for n in range(CLIENTS)))
    return sum(answered for answered, _ in counts), sum(lost for _, lost in counts)


def measure(name: str, run_dir: str, cases: list[tuple[bytes, object]], seconds: float) -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ours = ["-m", "trainer", "mode=serve", f"run_dir={run_dir}", f"serve.port={port}"]
    words = ours if name == "train" else ["-c", PLAIN, run_dir, str(port)]
    with subprocess.Popen([sys.executable, *words], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            asyncio.run(load(port, cases, 2))
            before = psutil.Process(server.pid).memory_info().rss
            answered, lost = asyncio.run(load(port, cases, seconds))
            after = psutil.Process(server.pid).memory_info().rss
        finally:
            server.terminate()
    memory = f"{before / 2**20:.0f} to {after / 2**20:.0f} MiB"
    print(f"{name}: {answered / seconds:,.0f} a second, {lost} of {answered:,} lost, {memory}")
    return answered / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir")
    parser.add_argument("rows", type=argparse.FileType())
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--peer-seconds", type=float, default=20)
    given = parser.parse_args()
    rows = list(islice(csv.DictReader(given.rows), ROWS))
    answers = trainer.load(given.run_dir).predict(rows)
    cases = [
        (json.dumps({"rows": [row]}).encode(), answer["prediction"])
        for row, answer in zip(rows, answers, strict=True)
    ]
    ours = measure("train", given.run_dir, cases, given.seconds)
    print(f"ratio: {ours / measure('fastapi', given.run_dir, cases, given.peer_seconds):.2f}")


if __name__ == "__main__":
    main()
