"""`diagnose` on several ranks, however they are started."""

import json
import signal
import socket
import sys
import time

import psutil
import pytest

from tests.support.paths import PROGRAMS
from tests.support.reports import statuses

SCRIPT = str(PROGRAMS / "ranks" / "training_on_ranks.py")
DIVERGING = ("bypass", "never_synced", "never_reduced", "local_clip", "clip_by_own_shards", "own_rate", "own_noise")
AGENT = PROGRAMS / "ranks" / "torchrun_agent.py"


@pytest.fixture(autouse=True)
def on_loopback(ranked):
    ranked.variables["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"


def diagnose(project, *words):
    finished = project.run("diagnose", "--format", "json", *words)
    assert "Time stats" not in finished.stderr  # DDP's complaint about a device that it cannot time
    (case,) = finished.cases.values()
    return case


def on_two_nodes(project, *loops):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = (str(listener.getsockname()[1]), str(listener.fileno()), "--format", "json", SCRIPT, "env", *loops)
        command = (sys.executable, str(AGENT))
        agents = [project.start(node, *words, command=command, pass_fds=[listener.fileno()]) for node in "01"]
    first, second = map(project.finish, agents)
    (case,) = first.cases.values()
    assert second.stdout == "" and bool(first.status) == (case["verdict"] != "pass")
    return case


def on_ranks(launch, project, *loops, options=()):
    if launch == "torchrun":
        return on_two_nodes(project, *loops)
    words = ("--ranks", "2", SCRIPT, "env") if launch == "--ranks" else (SCRIPT, launch)
    return diagnose(project, *options, *words, *loops)


def marks(case):
    """The code, rank and mark of each finding."""
    found = [
        (f["code"], f["evidence"]["rank"], f["locations"][0]["source"].partition("<- ")[2]) for f in case["findings"]
    ]
    return sorted(found)


@pytest.mark.parametrize(
    "launch", ["--ranks", *(pytest.param(way, marks=pytest.mark.thorough) for way in ("spawn", "torchrun"))]
)
def test_sound_training_passes(ranked, launch):
    options = ("--device", "sim") if launch == "--ranks" else ()
    loops = ("ddp", "with_a_loader", "accumulation_and_uneven_inputs", "fsdp", "tensor_parallel")
    case = on_ranks(launch, ranked, *loops, *["on_gpus"] * bool(options), options=options)
    assert "it ran on 2 ranks" in case["notes"]  # and not in the DataLoaders' workers
    assert (case["verdict"], case["findings"]) == ("pass", [])
    assert {statuses(case)[name] for name in ("backward", "replicas", "Gather", "Enter", "Leave")} == {"pass"}


@pytest.mark.thorough
@pytest.mark.parametrize("launch", ["spawn", "--ranks", "torchrun"])
def test_a_wrong_function_and_a_nan_are_charged_to_their_rank(ranked, launch):
    assert marks(on_ranks(launch, ranked, "wrong_on_one_rank", "nan_in_backward")) == [
        ("non-finite", 1, "nan_in_backward"),
        ("wrong-gradient", 1, "wrong_gradient_on_one_rank"),
    ]


@pytest.mark.thorough
def test_each_way_for_replicas_to_come_apart_has_its_line(ranked):
    case = on_ranks("fork", ranked, *DIVERGING, "wrong_gather", "nan_before_a_collective")
    assert marks(case) == [
        ("non-finite", 1, "nan_before_a"),
        *sorted(("replica-divergence", 1, loop) for loop in DIVERGING),
        ("wrong-gradient", 0, "wrong_gradient_keeps_its_share"),
    ]
    bypass, *_, noise = (finding for finding in case["findings"] if finding["code"] == "replica-divergence")
    assert (bypass["evidence"]["step"], noise["evidence"]["parameters"]) == (2, ["module.2.bias"])
    assert "it ran on 2 ranks" in case["notes"]  # and not in the DataLoader's worker


@pytest.mark.thorough
def test_divergence_can_be_waived_and_steps_end_every_rank(ranked):
    case = diagnose(ranked, "--ignore", "replica-divergence", "--steps", "2", SCRIPT, "fork", "never_reduced", "crash")
    assert (case["verdict"], [finding["severity"] for finding in case["findings"]]) == ("pass", ["waived"])


@pytest.mark.thorough
@pytest.mark.parametrize("launch", ["fork", "--ranks", "torchrun"])
def test_a_crash_has_the_line_of_each_rank(ranked, launch):
    case = on_ranks(launch, ranked, "crash")
    assert marks(case) == [("crash", 1, "crash")]
    assert case["findings"][0]["locations"][1]["role"] == "rank 0 waited here"


@pytest.mark.thorough
def test_a_skipped_collective(ranked):
    (finding,) = (one for one in on_ranks("fork", ranked, "skip")["findings"] if one["code"] == "timeout")
    assert finding["message"] == "rank 1 ended while rank 0 waited" and "<- skip" in finding["locations"][0]["source"]


@pytest.mark.thorough
@pytest.mark.parametrize("words", [(SCRIPT, "fork"), ("--ranks", "2", SCRIPT, "env")], ids=["fork", "--ranks"])
def test_a_hang_has_the_line_of_each_rank(ranked, words):
    case = diagnose(ranked, "--timeout", "30", *words, "hang")
    assert marks(case) == [("timeout", 1, "hang")]
    assert case["findings"][0]["locations"][1]["role"] == "rank 0 waited here"


@pytest.mark.parametrize(
    "words", [("diagnose", "--ranks", "2"), pytest.param(("run",), marks=pytest.mark.thorough)], ids=["diagnose", "run"]
)
def test_it_listens_on_the_loopback_interface_and_ctrl_c_leaves_no_process(ranked, words):
    ranked.copy(PROGRAMS / "ranks" / "idle_on_ranks.py", "idle.py")
    front = ranked.start(*words, "--format", "json", "idle.py")
    while not (ranked.folder / "ready").exists():
        assert front.poll() is None
        time.sleep(0.1)
    family = psutil.Process(front.pid).children(recursive=True)
    pids = {member.pid for member in family}
    sockets = [one for one in psutil.net_connections() if one.pid in pids and one.status == psutil.CONN_LISTEN]
    assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
    front.send_signal(signal.SIGINT)
    finished = ranked.finish(front)
    assert (finished.status, json.loads(finished.stdout)["incomplete"]) == (130, True)
    assert not psutil.wait_procs(family, timeout=10)[1]
