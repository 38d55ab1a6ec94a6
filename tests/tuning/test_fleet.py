"""TVM's own tracker and servers, on loopback."""

import math
import socket
import threading
import time

import pytest
from tvm import rpc
from tvm.rpc.tracker import Tracker

import relay_onnx
from relay_onnx.tuning import fleet
from tests.support.tuning import lines

HOST, PORTS = "127.0.0.1", (21000, 22000)


@pytest.fixture
def farm(monkeypatch):
    """The options for a tracker with two servers, and the servers."""
    monkeypatch.setenv("TVM_BIND_THREADS", "0")
    tracker = Tracker(HOST, *PORTS, silent=True)
    servers = [rpc.Server(HOST, *PORTS, key="board", tracker_addr=(HOST, tracker.port), silent=True) for _ in range(2)]
    for _ in range(1200):
        if len(rpc.connect_tracker(HOST, tracker.port).summary()["server_info"]) == 2:
            break
        time.sleep(0.05)
    yield {"target": "llvm -mcpu=native", "rpc_tracker": f"{HOST}:{tracker.port}", "rpc_key": "board"}, servers
    for process in (*servers, tracker):
        process.terminate()


def check_that_the_job_of_a_server_that_hangs_moves(options, monkeypatch):
    tried, released = [], threading.Event()

    def job(server):
        tried.append(server)
        return released.wait() if len(tried) == 1 else "answered"

    with monkeypatch.context() as patch, fleet.Fleet(options["rpc_tracker"], "board", None) as machines:
        patch.setattr(fleet, "_FIRST_JOB_SECONDS", 1)
        machines.start(job)
        assert machines.finish(math.inf) == (job, "answered") and tried[0] is not tried[1]
        released.set()
    tried.clear()  # which ends the sessions


def test_tuning_outlives_one_server_and_reports_the_loss_of_the_last(farm, dense, tmp_path, monkeypatch):
    (options, servers), path = farm, tmp_path / "records"
    with pytest.raises(relay_onnx.InputError, match="no server with the key 'bored'; it has 'board'"):
        relay_onnx.tune(dense, path, **options | {"rpc_key": "bored"})

    check_that_the_job_of_a_server_that_hangs_moves(options, monkeypatch)

    serve, load, used, lost, stops = fleet.Fleet._serve, fleet.Server.load, set(), [], []

    def serving(*arguments):
        serve(*arguments)
        lost.append(True)

    def loading(*arguments):
        used.add(threading.current_thread())
        return load(*arguments)

    def progress(report):
        if not stops and len(used) == 2:
            stops.append(report.trials)
            servers[0].terminate()
        elif len(stops) == 1 and lost and report.trials >= stops[0] + 2:
            stops.append(report.trials)
            servers[1].terminate()
            monkeypatch.setattr(fleet, "PATIENCE", 1)

    monkeypatch.setattr(fleet.Fleet, "_serve", serving)
    monkeypatch.setattr(fleet.Server, "load", loading)
    with pytest.raises(relay_onnx.ToolchainError, match="no free server with the key 'board'"):
        relay_onnx.tune(dense, path, budget=1000, progress=progress, **options)
    assert len(lines(path)) >= stops[1]
    assert {line.get("rejected") for line in lines(path)} <= {None, "it does not fit the kernel"}


def test_a_port_without_a_tracker_is_an_error(dense, tmp_path):
    with socket.socket() as unused:
        unused.bind((HOST, 0))
        options = {"rpc_tracker": f"{HOST}:{unused.getsockname()[1]}", "rpc_key": "board"}
        with pytest.raises(relay_onnx.ToolchainError, match="there is no RPC tracker at"):
            relay_onnx.tune(dense, tmp_path / "records", "llvm -mcpu=native", **options)
