"""A stand-in chat server on a free loopback port, for answers that a small model never gives."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def event(delta, finish_reason=None):
    return f"data: {json.dumps({'choices': [{'index': 0, 'delta': delta, 'finish_reason': finish_reason}]})}\n\n"


class ScriptedChat(ThreadingHTTPServer):
    """Answers by the last message: `think`, `endless`, `die` and `overflow` act so, and anything else is echoed."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.bodies = []
        self.hung_up = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_known = self.headers["Authorization"] == "Bearer sesame"
        self._reply(200 if is_known else 401, json.dumps({"data": [{"id": "first"}]}))

    def do_POST(self):
        self.server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        text = body["messages"][-1]["content"]
        if text == "overflow":
            self._reply(400, json.dumps({"error": {"message": "This model's maximum context length is 9 tokens."}}))
        elif text in ("endless", "die"):
            self._reply(200, event({"content": "On and on"}))
            if text == "endless":
                self.rfile.read()
                self.server.hung_up.set()
        else:
            thought = event({"reasoning": "Let me see."}) if text == "think" else ""
            self._reply(200, thought + event({"content": "<"}) + event({"content": json.loads(f'"{text}>"')}, "stop"))

    def _reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass
