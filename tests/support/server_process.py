"""`octavo serve` as a real process on a free loopback port."""

import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time

import openai
from prometheus_client.parser import text_string_to_metric_families

PATIENCE_SECONDS = 120


def eventually(condition):
    """Wait for a condition and return its value. The limit only keeps a broken run from hanging."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def read_events(response):
    """The rest of a stream's chunks. It must end with [DONE]."""
    *events, done, nothing = response.read().decode().lstrip("\n").split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    assert all(event.startswith("data: {") for event in events)
    return [strict_json(event.removeprefix("data: ")) for event in events]


class ServerProcess:
    """Starts at once; `ready()` waits for the summary. `prelude` is Python that runs first, to inject a fault.

    `module` is run with `python -m` in place of `octavo serve`, and gets the model as --model. `others` follow it.
    """

    def __init__(self, model, *flags, key=None, port=0, env=None, prelude="", module=None, others=()):
        script = f"{prelude}\nfrom octavo.cli.main import main\nraise SystemExit(main())"
        program = ["-m", module, "--model"] if module else ["-c", script, "serve"]
        command = [sys.executable, *program, model, *others, "--port", port, *flags]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
        self.process = subprocess.Popen(
            list(map(str, command)),
            env=inherited | ({"VLLM_API_KEY": key} if key else {}) | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.key, self._lines = key, []
        self._reader = threading.Thread(target=lambda: self._lines.extend(self.process.stdout), daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.wait()
        self.process.stdout.close()

    @property
    def log(self):
        return "".join(self._lines)

    def wait_for_log(self, pattern):
        eventually(lambda: re.search(pattern, self.log) or not self._reader.is_alive())
        match = re.search(pattern, self.log)
        assert match, self.log
        return match

    def ready(self):
        self.port = int(self.wait_for_log(r"URL +http://127\.0\.0\.1:(\d+)")[1])
        self.url = f"http://127.0.0.1:{self.port}"
        http_client = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, http_client=http_client
        )
        return self

    def wait(self):
        """The exit status, once the log is complete."""
        status = self.process.wait(PATIENCE_SECONDS)
        self._reader.join()
        return status

    def send(self, path, body=None, headers=None):
        """The connection, with the request sent: a GET, or a POST of bytes or of anything else as JSON."""
        defaults = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
        connection.request("GET" if body is None else "POST", path, data, defaults | (headers or {}))
        return connection

    def fetch(self, path, body=None, headers=None):
        """The status, and the body as JSON if it is that."""
        connection = self.send(path, body, headers)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        return response.status, strict_json(text) if response.getheader("Content-Type") == "application/json" else text

    def complete(self, prompt, **fields):
        return self._generate("/v1/completions", {"prompt": prompt, **fields})

    def chat(self, text, **fields):
        return self._generate("/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **fields})

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        (value,) = (s.value for s in samples if s.name == f"vllm:{name}" and labels.items() <= s.labels.items())
        return value

    def _generate(self, path, fields):
        """The answer, or the list of its chunks. It is greedy unless the fields say otherwise."""
        connection = self.send(path, {"temperature": 0, **fields})
        response = connection.getresponse()
        assert response.status == 200, response.read()
        result = read_events(response) if fields.get("stream") else strict_json(response.read())
        connection.close()
        return result
