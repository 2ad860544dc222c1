"""An engine at one setting, in a process of its own, that can be timed on a workload."""

from __future__ import annotations

import json
import random
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from core.cli.workloads import Workload

WARM_UP_TOKENS = 1024
"""A workload with more prompt tokens than this gets a shortened warm-up."""


@dataclass(eq=False)
class PythonEngine:
    name: str
    python: Path
    model: Path
    threads: int
    vocab_size: int
    options: dict[str, Any]
    _process: subprocess.Popen[str] | None = None
    _warm: set[Workload] = field(default_factory=set)
    _rng: random.Random = field(default_factory=lambda: random.Random(0))

    @property
    def setting(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.options.items())

    def time(self, workload: Workload) -> float:
        if workload not in self._warm:
            requests, prompt, output = workload
            self._run(Workload(requests, min(prompt, WARM_UP_TOKENS // requests), min(output, 16)))
            self._warm.add(workload)
        return self._run(workload)

    def close(self) -> None:
        if self._process is not None:
            self._process.communicate()
        self._process = None
        self._warm.clear()

    def _run(self, workload: Workload) -> float:
        if self._process is None:
            job = json.dumps([self.name, str(self.model), self.threads, self.options])
            command = [str(self.python), str(Path(__file__).with_name("serve_timings.py")), job]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        assert self._process.stdin and self._process.stdout
        prompts = workload.prompts(self.vocab_size, self._rng)
        print(json.dumps([prompts, workload.output_tokens]), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("seconds "):
                return float(line.split()[1])
        raise RuntimeError(f"{self.name} ({self.setting}) stopped; its error is above")


@dataclass(eq=False)
class LlamaEngine:
    """llama-batched-bench neither samples nor detokenises, which gives it a small head start."""

    name: str
    tool: Path
    model: Path
    threads: int
    setting: str

    def reads_model(self) -> bool:
        """A fork may lack an architecture. Any other failure is raised."""
        try:
            self.time(Workload(1, 1, 1))
        except RuntimeError as error:
            if "unknown model architecture" not in str(error):
                raise
            print(f"  {self.name} lacks this architecture", flush=True)
            return False
        return True

    def time(self, workload: Workload) -> float:
        requests, prompt, output = workload
        flags, _, limit = self.setting.partition("slots=")
        slots = min(requests, int(limit or requests))
        groups = requests // slots
        # The tool warms up on 16 tokens. Short prompts also get a whole pass, which is dropped.
        rehearsal = "1," * (requests * prompt <= WARM_UP_TOKENS)
        context = slots * -(-(prompt + output) // 256) * 256
        command = [
            *(self.tool, "-m", self.model, "-t", self.threads, "-tb", self.threads, "-c", context),
            # The prompt's pass gives the first token.
            *("-b", 4096, "-npp", prompt, "-ntg", f"{rehearsal}{output - 1}", *flags.split()),
            *("-npl", ",".join([str(slots)] * groups)),
        ]
        with tempfile.TemporaryDirectory() as scratch:  # Some builds leave a log behind.
            done = subprocess.run(list(map(str, command)), capture_output=True, cwd=scratch)
        text = (done.stdout + done.stderr).decode(errors="replace")
        rows = [row.split("|") for row in re.findall(r"^\| *\d+ \|.*", text, re.MULTILINE)]
        if done.returncode or len(rows) < groups:
            raise RuntimeError(f"{self.name} ({self.setting}) failed: {text[-500:]}")
        return sum(float(cells[5]) + float(cells[7]) for cells in rows[-groups:])

    def close(self) -> None:
        """Each timing is a process of its own."""


Contender = PythonEngine | LlamaEngine
