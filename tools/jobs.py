"""Runs a benchmark's jobs on this machine. As a program, it is what Slurm runs: `jobs.py LIST [report]`."""

import json
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
LARGEST_ARRAY = 1000  # Slurm's usual limit; beyond it, a task of the array runs several jobs in turn
PROGRESS_SECONDS = 60


class Step(NamedTuple):
    """A command that leaves a result.json in its folder."""

    folder: str
    command: list[str]
    seconds: float  # a rough guess, for one core

    def log(self) -> str:
        path = Path(self.folder, "log.txt")
        return path.read_text(errors="replace") if path.exists() else ""

    def share_done(self) -> float:
        found = re.findall(r"(?m)^step ([\d,]+) of ([\d,]+)", self.log().replace(",", ""))
        return int(found[-1][0]) / int(found[-1][1]) if found else 0.0


Job = list[Step]  # a run, and then its questions and sequels


class Runner:
    """Starts processes until it is stopped, and then leaves none behind."""

    def __init__(self) -> None:
        self.processes: set[subprocess.Popen[bytes]] = set()
        self.lock, self.stopped = threading.Lock(), False

    def run(self, job: Job, gpu: str | None = None) -> bool:
        return all(self.run_step(step, gpu) for step in job)

    def run_step(self, step: Step, gpu: str | None) -> bool:
        environment = os.environ | ONE_THREAD | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})
        result, is_question = Path(step.folder, "result.json"), "--eval-only" in step.command
        result.parent.mkdir(parents=True, exist_ok=True)
        with self.lock, result.with_name("log.txt").open("ab") as log:
            if self.stopped:
                return False
            process = subprocess.Popen(step.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
            self.processes.add(process)
        if process.wait():
            return False
        if is_question:  # its answer lies in the folder of the run that it was asked about
            shutil.move(re.findall(r"(?m)^Wrote (.*result\.json)$", step.log())[-1], result)
        return True

    def stop(self) -> None:
        with self.lock:
            self.stopped = True
            for process in self.processes:
                process.kill()  # each has a checkpoint that is at most a minute old


def run_here(jobs: list[Job], slots: int, gpus: list[str], report: list[str], seed_ends: set[int]) -> None:
    """Run the jobs in order. The report is written whenever the first `seed_ends` of them are over."""
    places: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    for slot in range(slots):
        places.put(gpus[slot % len(gpus)] if gpus else None)

    def run(job: Job) -> bool:
        place = places.get()
        try:
            return runner.run(job, place)
        finally:
            places.put(place)

    for number in {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    runner, began, left_at_first = Runner(), time.monotonic(), work_left(jobs)
    with ThreadPoolExecutor(slots) as pool:
        try:
            waiting = {pool.submit(run, job): index for index, job in enumerate(jobs)}
            while waiting:
                for future in wait(waiting, PROGRESS_SECONDS, FIRST_COMPLETED).done:
                    name = Path(jobs[waiting.pop(future)][0].folder).name
                    print(f"{'done  ' if future.result() else 'failed'} {name}")
                left = work_left([jobs[index] for index in waiting.values()])
                print_progress(len(jobs) - len(waiting), len(jobs), left, left_at_first, time.monotonic() - began)
                whole = {end for end in seed_ends if end <= min(waiting.values(), default=0)}
                if whole:
                    seed_ends -= whole
                    subprocess.run(report, env=os.environ | ONE_THREAD, capture_output=True)
                    print(f"Another seed is whole, and in {report[-1]}/report.md", flush=True)
        except SystemExit:
            print("Stopped. The same command resumes.", file=sys.stderr)
            raise
        finally:
            runner.stop()
            pool.shutdown(cancel_futures=True)


def work_left(jobs: list[Job]) -> float:
    return sum(step.seconds * (1 - step.share_done()) for job in jobs for step in job)


def print_progress(ended: int, total: int, left: float, left_at_first: float, seconds: float) -> None:
    """The time left comes from how fast this machine has done the work so far."""
    done = left_at_first - left
    estimate = f"; about {timedelta(seconds=round(left * seconds / done))} left" if done > 0 and left else ""
    print(f"[{ended}/{total}] runs have ended{estimate}", flush=True)


def conclude(jobs: list[Job], report: list[str]) -> int:
    """Write the report, and name each job's first step that has no result. Returns the exit status."""
    failed = subprocess.run(report).returncode != 0
    for job in jobs:
        for step in [step for step in job if not Path(step.folder, "result.json").exists()][:1]:
            last_line = "".join(step.log().splitlines()[-1:])
            print(f"FAILED: {Path(step.folder).name}; see {step.folder}/log.txt\n  {last_line}", file=sys.stderr)
            failed = True
    return int(failed)


def main(job_list: str, part: str = "array") -> int:
    listed = json.loads(Path(job_list).read_bytes())
    jobs = [[Step(*step) for step in job] for job in listed["jobs"]]
    if part == "report":
        return conclude(jobs, listed["report"])
    outcomes = [Runner().run(job) for job in jobs[int(os.environ["SLURM_ARRAY_TASK_ID"]) - 1 :: LARGEST_ARRAY]]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
