"""Submits a benchmark's jobs as one Slurm array, and its report as a job that waits for them."""

import json
import math
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.jobs import LARGEST_ARRAY, ROOT, Job


def chosen(options: list[str], names: str) -> list[str]:
    """Those of sbatch's options whose names match, with their values."""
    words, is_kept = [], False
    for word in options:
        is_kept = bool(re.match(names, word)) if word.startswith("-") else is_kept
        words += [word] * is_kept
    return words


def submit(
    jobs: list[Job], report: list[str], folder: Path, slots: int | None, memory: str, options: list[str]
) -> None:
    """`options` are the user's for the array. They come last, and so override ours."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", prefix="jobs.", dir=folder, delete=False) as job_list:  # read when they start
        json.dump({"jobs": jobs, "report": report}, job_list)
    logs, name = str(folder).replace("%", "%%"), f"--job-name=ocarl-{folder.parent.name}"

    def sbatch(part: str, *more: str) -> subprocess.CompletedProcess[str]:
        script = f"#!/bin/sh\nexec {shlex.join([sys.executable, str(ROOT / 'tools/jobs.py'), job_list.name, part])}\n"
        command = ["sbatch", "--parsable", "--ntasks=1", "--requeue", "--open-mode=append", *more]
        return subprocess.run(command, input=script, capture_output=True, text=True)

    def number(answer: subprocess.CompletedProcess[str], what: str) -> str:
        if answer.returncode:
            raise SystemExit(f"sbatch refused {what}: {' '.join(answer.stderr.split())}")
        return answer.stdout.strip().split(";")[0]

    longest = max(sum(step.seconds for step in job) for job in jobs) * math.ceil(len(jobs) / LARGEST_ARRAY)
    needs = [f"--time={15 + round(1.5 * longest / 60)}"]
    needs += [] if chosen(options, "--mem") else [f"--mem={memory}"]
    needs += [] if chosen(options, "--cpus-per-gpu") else ["--cpus-per-task=1"]
    tasks = f"--array=1-{min(len(jobs), LARGEST_ARRAY)}" + (f"%{slots}" if slots else "")
    array = number(sbatch("array", name, tasks, f"--output={logs}/%A_%a.out", *needs, *options), "the job array")

    # The report must be let in as the array was. It needs no GPU, so it avoids a GPU's partition where it can.
    last = ["report", f"{name}-report", f"--dependency=afterany:{array}", "--time=30", f"--output={logs}/report-%j.out"]
    last += chosen(options, "--account|-A")
    gpu = chosen(options, "--gres|--gpus|-G")
    answer = sbatch(*last) if gpu else None
    if answer is None or answer.returncode:
        answer = sbatch(*last, *chosen(options, "--partition|--qos|-p|-q"), *gpu)
    job = number(answer, f"the report, though it took the array as job {array}")
    print(f"Submitted the runs as job {array} and the report as job {job}, whose log will name any run that failed:")
    print(folder / f"report-{job}.out")
