"""A chat endpoint on loopback that can be made to fail."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.serving import serve_in_a_thread

KEY = "sk-test-0123456789"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        stub, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with stub.lock:
            outcome = stub.script.pop(0) if stub.script else stub.otherwise
            stub.seen.append((self.headers["Authorization"], body, time.monotonic()))
        if stub.barrier:
            with stub.lock:
                stub.in_flight += 1
                stub.peak = max(stub.peak, stub.in_flight)
            stub.barrier.wait(timeout=20)
            with stub.lock:
                stub.in_flight -= 1
        if outcome == "hang":
            stub.closing.wait(20)
            return
        quoted = f"You sent {self.headers['Authorization']}."
        reply = stub.reply(body) if stub.reply else f"{quoted}\nBest action: go"
        message = {"role": "assistant", **(reply if isinstance(reply, dict) else {"content": reply})}
        choice = {"message": message, "finish_reason": message.pop("finish_reason", "stop")}
        content = {"choices": [choice]} if outcome in (200, "drip") else {"error": {"message": quoted}}
        if unknown := body.keys() & stub.unknown:
            outcome, content = stub.refusal(f"Unsupported parameter: '{min(unknown)}'.")
        self.send_response(200 if isinstance(outcome, str) else outcome)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        with suppress(OSError):
            for _ in range(400 * (outcome == "drip")):
                self.wfile.write(b" ")
                stub.closing.wait(0.05)
            self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_endpoint():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(script=[], otherwise=200, seen=[], barrier=None, in_flight=0, peak=0, reply=None)
        server.unknown, server.refusal = set(), lambda reason: (400, {"error": {"message": reason}})
        server.lock, server.closing = threading.Lock(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        serve_in_a_thread(server)
        yield server
        server.closing.set()
        server.shutdown()
