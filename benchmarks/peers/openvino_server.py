"""Put OpenVINO GenAI's continuous batching behind just enough HTTP for ../loadgen.py.

    optimum-cli export openvino -m MODEL --weight-format fp16 DIR    # or int8, int4
    python openvino_server.py DIR PORT

Needs openvino-genai, and optimum-intel for the export. It streams token counts, not text.
"""

import itertools
import json
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import openvino
import openvino_genai as genai

arrivals: queue.Queue = queue.Queue()


def run_engine(pipeline: genai.ContinuousBatchingPipeline) -> None:
    running, ids = [], itertools.count()
    while True:
        while not running or not arrivals.empty():
            body, tokens = arrivals.get()
            config = genai.GenerationConfig(
                max_new_tokens=body["max_tokens"],
                ignore_eos=True,
                do_sample=True,
                temperature=body["temperature"],
                top_k=body["top_k"],
                top_p=body["top_p"],
            )
            prompt = openvino.Tensor(np.array([body["prompt"]], dtype=np.int64))
            running.append((pipeline.add_request(next(ids), prompt, config), tokens))
        pipeline.step()
        for handle, tokens in list(running):
            while handle.can_read():
                tokens.put(sum(len(output.generated_ids) for output in handle.read().values()))
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                tokens.put(None)
                running.remove((handle, tokens))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "openvino"}]}')

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        tokens: queue.Queue = queue.Queue()
        arrivals.put((body, tokens))
        self.send_response(200)
        self.end_headers()
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": 0}
        for count in filter(None, iter(tokens.get, None)):
            usage["completion_tokens"] += count
            self.wfile.write(f"data: {json.dumps({'choices': [{}], 'usage': usage})}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


if __name__ == "__main__":
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = 4, True
    engine = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU")
    threading.Thread(target=run_engine, args=(engine,), daemon=True).start()
    Server(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
