"""What `scripts/check_gpu.sh` runs: each step in its own process, under one deadline."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).resolve().parents[1]
PARTS = ("tests", "benchmark", "profile")
MODELS = ("swin_t", "swin_b")
TESTS = ("tests/gpu/attention.py", "tests/gpu/training.py")
BASELINE, PROFILED = "timm, compiled", "swin, compiled, triton"
SIDES = (BASELINE, PROFILED, "swin, compiled", "swin", "timm")
# Module: package.
NEEDED = {
    **{name: name for name in ("torch", "torchvision", "triton", "timm", "pytest", "yacs", "rich")},
    **{name: name for name in ("numpy", "tensorboard", "jinja2", "safetensors", "huggingface_hub")},
    **{"PIL": "pillow", "yaml": "pyyaml", "ftfy": "ftfy"},
}
# What to allow for each step that shares the machine with others.
_STEP_GIGABYTES, _STEP_CORES = 14, 3


class Report:
    """Runs steps, and rewrites the JSON file after each, so that a killed check leaves one too."""

    def __init__(self, out: Path, minutes: float, machine: dict[str, Any]) -> None:
        self.path, self.log = out / "gpu.json", out / "gpu.log"
        self.deadline = time.monotonic() + 60 * minutes
        self.found: dict[str, Any] = {"passed": False, "failures": [], "machine": machine}
        self.found.update(steps=[], benchmark=[], profile=None)
        self._lock = threading.Lock()
        self.log.write_text("")
        self.save()

    def save(self) -> None:
        self.path.write_text(json.dumps(self.found, indent=2) + "\n")

    def step(self, name: str, *arguments: str) -> str | None:
        """The output of Python with these arguments, or None if it failed."""
        start = time.monotonic()
        code, output = self._run(arguments) if start < self.deadline else (None, "")
        seconds, lines = round(time.monotonic() - start, 1), output.strip().splitlines()
        failures = [line for line in lines if line.startswith(("FAILED ", "ERROR "))]
        if code is None:
            failures.append(
                "out of time, or interrupted; raise --minutes, or pass --only or --models"
            )
        elif code and not failures:
            failures.append(f"exit code {code}: {''.join(lines[-1:])}")
        with self._lock:
            self.found["steps"].append({"name": name, "passed": code == 0, "seconds": seconds})
            self.found["failures"] += [f"{name}: {failure}" for failure in failures]
            with self.log.open("a") as log:
                log.write(f"\n== {name}\n{output}")
            self.save()
            print(f"{'ok' if code == 0 else 'FAILED':<7}{name} ({seconds:.0f} s)", flush=True)
        return output if code == 0 else None

    def _run(self, arguments: tuple[str, ...]) -> tuple[int | None, str]:
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                cwd=ROOT,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            while process.poll() is None and time.monotonic() < self.deadline:
                time.sleep(0.1)
            code = process.poll()
            with contextlib.suppress(ProcessLookupError):  # with its loaders and compilers
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            log.seek(0)
            return code, log.read()


def refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def describe_machine(cpu: bool) -> dict[str, Any]:
    if importlib.util.find_spec("torch") is None:
        refuse(f"{sys.executable} has no torch. Set PYTHON to one that has.")
    import torch

    if not cpu and not torch.cuda.is_available():
        refuse(f"torch {torch.__version__} finds no GPU. --cpu runs the same steps without one.")
    if missing := [name for module, name in NEEDED.items() if not importlib.util.find_spec(module)]:
        refuse(
            f"{sys.executable} lacks {', '.join(missing)}, and this script installs nothing. "
            "benchmarks/README.md shows how to bring them to a machine with no network."
        )
    machine = {"device": "cpu", "cores": len(os.sched_getaffinity(0)), "CUDA": torch.version.cuda}
    if not cpu:
        card = torch.cuda.get_device_properties(0)
        machine.update(device=card.name, gigabytes=round(card.total_memory / 1e9))
    return {**machine, **{name: version(name) for name in ("torch", "triton", "timm")}}


def run_steps(report: Report, args: argparse.Namespace, scratch: str) -> None:
    def workload(task: str, model: str, side: str = "") -> Any:
        request = {"task": task, "model": model, "side": side, "device": device}
        request.update(scratch=scratch, out=str(args.out))
        script = str(Path(__file__).with_name("gpu_workloads.py"))
        output = report.step(f"{task} {model} {side}".strip(), script, json.dumps(request))
        results = [line for line in (output or "").splitlines() if line.startswith("RESULT ")]
        return json.loads(results[-1].partition(" ")[2]) if results else None

    device, machine = "cpu" if args.cpu else "cuda", report.found["machine"]
    os.environ.update(SWIN_TEST_DEVICE=device, TRITON_INTERPRET="1" if args.cpu else "0")
    os.environ.update(HF_HUB_OFFLINE="1", COLUMNS="200")  # pytest cuts its summary to the width
    models = ["tiny"] if args.cpu else args.models
    timed = models if "benchmark" in args.only else []

    # Nothing here is timed, so these share the card. Compiling fills the cache for the benchmark.
    room = min(machine.get("gigabytes", 0) // _STEP_GIGABYTES, machine["cores"] // _STEP_CORES)
    with ThreadPoolExecutor(2 if args.cpu else max(1, room)) as pool:
        pytest = ("-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider")
        jobs = [
            pool.submit(report.step, path, *pytest, path) for path in TESTS if "tests" in args.only
        ]
        if args.cpu or room > 1:
            compiled = [BASELINE] if args.cpu else [side for side in SIDES if "compiled" in side]
            jobs += [pool.submit(workload, "compile", m, side) for side in compiled for m in timed]
        if timed:
            jobs.append(pool.submit(workload, "photos", models[0]))
    for job in jobs:
        job.result()

    for model in models:
        for side in SIDES if timed else ():
            for row in workload("train", model, side) or []:
                report.found["benchmark"].append({"model": model, "side": side, **row})
        if "profile" in args.only and model == models[0]:
            report.found["profile"] = workload("profile", model, PROFILED)


def tabulate(rows: list[dict[str, Any]]) -> None:
    """Adds each row's ratio to the baseline, and prints a Markdown table."""
    baselines = {(r["model"], r["data"]): r["images_per_s"] for r in rows if r["side"] == BASELINE}
    print("\n| Model | Data | | images/s | x compiled timm | peak GB |\n|---|---|---|--:|--:|--:|")
    for row in sorted(rows, key=lambda row: (row["model"], row["data"])):
        baseline = baselines.get((row["model"], row["data"]))
        row["over_compiled_timm"] = row["images_per_s"] / baseline if baseline else None
        ratio, peak = (f"{v:.2f}" if v else "" for v in (row["over_compiled_timm"], row["peak_gb"]))
        cells = row["model"], row["data"], row["side"], f"{row['images_per_s']:,.0f}", ratio, peak
        print(f"| {' | '.join(cells)} |")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/check_gpu.sh")
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--out", type=lambda path: Path(path).resolve(), default="output/check_gpu")
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    args = parser.parse_args()
    machine = describe_machine(args.cpu)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        report = Report(args.out, args.minutes, machine)
    except OSError as error:
        refuse(f"--out is {args.out}, which cannot be written: {error.strerror}.")
    for number in (signal.SIGINT, signal.SIGTERM):  # stop the steps, and report what there is
        signal.signal(number, lambda *_: setattr(report, "deadline", 0))

    with tempfile.TemporaryDirectory() as scratch:
        run_steps(report, args, scratch)
    if report.found["benchmark"]:
        tabulate(report.found["benchmark"])
    failures = report.found["failures"]
    report.found["passed"] = not failures
    report.save()
    print("\n".join(["", "Failed:", *failures]) if failures else "\nAll passed.")
    print(f"The results are in {report.path}, and each step's output in {report.log}.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
