"""benchmark.sh --slurm against a real one-machine Slurm. Opt in, as root:

apt install slurmctld slurmd slurm-client munge && OCARL_TEST_SLURM=1 pytest tests/test_slurm.py
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from helpers import ROOT, result, wait_until

pytestmark = pytest.mark.skipif(not os.environ.get("OCARL_TEST_SLURM"), reason="set OCARL_TEST_SLURM=1 to start Slurm")

# One CPU, so that a job in the `urgent` partition pre-empts whatever is running.
CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthInfo=socket={folder}/munge
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1 RealMemory=4096
PartitionName=normal Nodes=localhost Default=YES PriorityTier=1
PartitionName=urgent Nodes=localhost PriorityTier=2
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def slurm(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # a short path, for the socket
        os.chmod(folder, 0o755)
        with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
            ports = a.getsockname()[1], b.getsockname()[1]
        Path(folder, "slurm.conf").write_text(CONFIGURATION.format(folder=folder, ports=ports))
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        subprocess.run(["mungekey", "--create", f"--keyfile={folder}/key"], check=True)
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        daemons = [subprocess.Popen(["munged", "--foreground", f"--socket={folder}/munge", *files])]
        try:
            wait_until(Path(folder, "munge").exists, 10)
            daemons += map(subprocess.Popen, (["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]))
            wait_until(lambda: ask("sinfo", "-h", "-p", "normal", "-o", "%T") == "idle", 60)
            yield
        finally:
            ask("scancel", "--user=root")
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(30)


def test_an_array_survives_pre_emption_and_a_failure_and_then_reports(slurm, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    good, bad = (Path(f"my runs/quick/Hunter-Z4C4-v0__cnn_ppo__{seed}__40960-steps") for seed in (1, 2))
    (bad / ".checkpoint.pt.tmp").mkdir(parents=True)  # so that it cannot save
    words = "--slurm --methods cnn --tasks Z4C4 --seeds 1-2 --steps 40960 --sbatch --time=10 --sbatch -pnormal".split()
    subprocess.run(["bash", ROOT / "benchmark.sh", "--out", "my runs", *words], check=True)
    assert "(Dependency)" in ask("squeue") or "afterany" in ask("squeue", "-o", "%E")

    wait_until(lambda: (good / "log.txt").exists() and "steps/s" in (good / "log.txt").read_text())
    job = ask("squeue", "-h", "--states=RUNNING", "-o", "%i")
    subprocess.run(["sbatch", "--wait", "--partition=urgent", "--wrap=true"], check=True, timeout=120)
    ask("scontrol", "update", f"JobId={job}", "StartTime=now")  # Slurm would wait two minutes
    wait_until(lambda: not ask("squeue", "-h"), 600)

    log = (good / "log.txt").read_text()
    assert "Resuming" in log and result(good)["steps"] == 40960
    assert "| PPO |" in Path("my runs/quick/report/report.md").read_text()
    (report_log,) = Path("my runs/quick/slurm").glob("report-*.out")
    assert f"FAILED: {bad.name}; see {bad}/log.txt" in report_log.read_text()
