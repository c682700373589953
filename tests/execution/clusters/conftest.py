"""A SLURM of one node, which listens on the loopback address alone and has no authentication."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack

import pytest

PROGRAMS = "slurmctld", "slurmd", "sbatch", "sinfo", "scancel"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def configuration(folder):
    settings = {
        "ClusterName": "gphmc",
        "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}(127.0.0.1)",
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "AuthType": "auth/none",
        "CredType": "cred/none",
        "SlurmUser": "root",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "SlurmdParameters": "config_overrides",
        "KillWait": 5,
        "MaxArraySize": 101,
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder,
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "node.pid",
        "NodeName": "only NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=64 RealMemory=256000",
        "PartitionName": "queue Nodes=only Default=YES",
    }
    return "".join(f"{key}={value}\n" for key, value in settings.items())


def is_idle():
    return "idle" in subprocess.run(["sinfo", "-h"], capture_output=True, text=True).stdout


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Start the queue, and work in an empty folder. Returns the controller's log."""
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        pytest.skip(f"SLURM is not installed: there is no {missing[0]}")
    if os.geteuid():
        pytest.skip("SLURM's node needs root")
    (folder := tmp_path / "slurm").mkdir()
    (folder / "slurm.conf").write_text(configuration(folder))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        for command in ["slurmctld", "-D"], ["slurmd", "-D", "-N", "only"]:
            log = stack.enter_context((folder / f"{command[0]}.log").open("w"))
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
        deadline = time.monotonic() + 60
        while not is_idle():
            assert time.monotonic() < deadline, (folder / "slurmd.log").read_text()
            time.sleep(0.5)
        yield folder / "slurmctld.log"
        subprocess.run(["scancel", "--partition=queue", "--signal=KILL", "--full"], check=False)
        time.sleep(1)
