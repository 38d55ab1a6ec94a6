"""A bundle in headless Chromium. A script of the test's runs beside it, and posts its result."""

import contextlib
import functools
import http.server
import os
import queue
import shutil
import signal
import subprocess
import tempfile
import threading

from tests.platforms.elsewhere import HERE, exchanging
from tests.support.deployed import tool

_OFFLINE = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
)

_PAGE = """<!doctype html><body><script type="module">
    const result = async () => {{ {script} }};
    result().then((body) => ["result", body], (error) => ["error", error.stack])
        .then(([path, body]) => fetch(path, {{ method: "POST", body }}));
</script>"""


class _Handler(http.server.SimpleHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.put((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


def evaluate(folder, script):
    """What the body of an async function returns, as bytes."""
    command = [tool("chromium"), *_OFFLINE, *["--no-sandbox"] * (os.geteuid() == 0)]
    (folder / "test.html").write_text(_PAGE.format(script=script))
    with contextlib.ExitStack() as stack:
        handler = functools.partial(_Handler, directory=folder)
        server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        server.posts = queue.Queue()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        profile = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        command += [f"--user-data-dir={profile}", f"http://127.0.0.1:{server.server_port}/test.html"]
        browser = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True))
        stack.callback(os.killpg, browser.pid, signal.SIGKILL)
        path, body = server.posts.get(timeout=240)
    assert path == "/result", body.decode()
    return body


def in_chromium(library):
    shutil.copy(HERE / "driver.mjs", library.parent)

    def exchange(inputs):
        (library.parent / "inputs").write_bytes(inputs)
        script = """const { exchange } = await import("./driver.mjs");
                    return exchange("model.wasm", await (await fetch("inputs")).arrayBuffer());"""
        return evaluate(library.parent, script)

    return exchanging(library, exchange)
