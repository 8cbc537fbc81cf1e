import threading


def serve_in_a_thread(server):
    """`shutdown` waits for the next poll, which by default is half a second away."""
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
