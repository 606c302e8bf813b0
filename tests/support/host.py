"""A real ComfyUI for tests: run a script inside it, or a server on loopback.

COMFYUI_DIR names any checkout, and COMFYUI_PYTHON its interpreter (default: this one).
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import torch
from needs import ROOT, missing

# ComfyUI only logs these, and goes on with a LoRA that is partly applied.
COMPLAINT = re.compile(r"^.*(?:lora key not loaded|NOT LOADED|ERROR lora).*$", re.MULTILINE)

_LAUNCHER = """
import json, runpy, sys
import comfy.cli_args
comfy.cli_args.args.cpu = True
script, function, result = sys.argv[1:]
answer = runpy.run_path(script)[function](*json.load(sys.stdin))
with open(result, "w") as file:
    json.dump(answer, file)
"""
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def checkout():
    """ComfyUI's folder and its interpreter."""
    folder = os.environ.get("COMFYUI_DIR")
    if not folder or not (Path(folder) / "main.py").is_file():
        missing("a ComfyUI checkout (COMFYUI_DIR)")
    return Path(folder).resolve(), os.environ.get("COMFYUI_PYTHON", sys.executable)


def _environment(*paths):
    # Bytecode goes beside neither the checkout nor the repository, and is kept: starts are slow.
    cache = Path(tempfile.gettempdir()) / "lora-spectra-host-bytecode"
    unwanted = ("PYTHONDONTWRITEBYTECODE", "TRITON_INTERPRET")
    return {k: v for k, v in os.environ.items() if k not in unwanted} | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONPYCACHEPREFIX": str(cache),
        "HF_HUB_OFFLINE": "1",
        "XDG_CACHE_HOME": str(cache),  # the Library node's index stays out of the user's
    }


def call(script, function, *arguments, complaints=False, timeout=600):
    """`function(*arguments)` of the file `script`, in ComfyUI's interpreter, on the CPU.

    Arguments and result travel as JSON. The script can import comfy, ComfyUI's `nodes`,
    lora_spectra and tests/support, but not pytest. A start takes seconds, so do many checks in one
    call. A LoRA key that ComfyUI logs as skipped is a failure, unless `complaints` is true.
    """
    folder, python = checkout()
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "lora_spectra").symlink_to(ROOT)
        result = Path(scratch) / "result.json"
        done = subprocess.run(
            [python, "-c", _LAUNCHER, Path(script).resolve(), function, result],
            input=json.dumps(arguments, default=str),
            cwd=scratch,
            env=_environment(folder, Path(__file__).parent),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == 0, done.stdout[-6000:]
        assert complaints or not COMPLAINT.search(done.stdout), COMPLAINT.findall(done.stdout)[:10]
        return json.loads(result.read_text())


class RunError(Exception):
    """ComfyUI refused a prompt, or a node raised."""


class Server:
    """A running ComfyUI whose folders are under `base`."""

    def __init__(self, base, port, process):
        self.base, self.url, self.process = base, f"http://127.0.0.1:{port}", process

    def log(self):
        return (self.base / "server.log").read_text(errors="replace")

    def request(self, path, body=None, timeout=120):
        """The body of the answer to a GET, or to a POST of text or JSON."""
        kind = "text/plain" if isinstance(body, str) else "application/json"
        data = None if body is None else body if isinstance(body, str) else json.dumps(body)
        request = urllib.request.Request(
            self.url + path, data and data.encode(), {"Content-Type": kind}
        )
        with _DIRECT.open(request, timeout=timeout) as answer:
            return answer.read()

    def get(self, path):
        return json.loads(self.request(path))

    def queue(self, prompt):
        try:
            return json.loads(self.request("/prompt", {"prompt": prompt}))["prompt_id"]
        except urllib.error.HTTPError as refusal:
            raise RunError(refusal.read().decode()) from None

    def finished(self, prompt_id):
        """The history entry of a prompt, with its status messages by name under "events"."""
        entry = wait_for(lambda: self.get(f"/history/{prompt_id}").get(prompt_id))
        return entry | {"events": dict(entry["status"]["messages"])}

    def run(self, prompt):
        """Queue a prompt in API form and wait for its history entry."""
        entry = self.finished(self.queue(prompt))
        if error := entry["events"].get("execution_error"):
            raise RunError(error["exception_message"] + "".join(error["traceback"][-4:]))
        return entry

    def answers(self):
        assert self.process.poll() is None, self.log()[-6000:]
        try:
            return bool(self.get("/system_stats"))
        except OSError:
            return False


def wait_for(probe, timeout=300):
    deadline = time.monotonic() + timeout
    while not (value := probe()):
        assert time.monotonic() < deadline, "ComfyUI did not answer in time"
        time.sleep(0.05)
    return value


@contextmanager
def serve(base, *flags, precision="--fp32-unet"):
    """A server on a free loopback port, and on the GPU if there is one.

    Packs go in `base`/custom_nodes before it starts.
    """
    folder, python = checkout()
    for name in ("custom_nodes", "user", "models/loras", "models/diffusion_models"):
        (base / name).mkdir(parents=True, exist_ok=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [python, folder / "main.py", "--listen", "127.0.0.1", "--port", str(port)]
    command += precision.split() if torch.cuda.is_available() else ["--cpu"]
    command += ["--disable-api-nodes", "--disable-auto-launch", "--base-directory", base]
    command += ["--database-url", "sqlite:///:memory:", *flags]
    with (base / "server.log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=base, env=_environment(), stdout=log, stderr=subprocess.STDOUT
        )
    try:
        server = Server(base, port, process)
        wait_for(server.answers)
        yield server
    finally:
        process.kill()
        process.wait()
