"""The benchmarks that reach into the engine still run. Their figures are not judged."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.converted import tiny_file

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
ON_CPU = ["device=cpu", "threads=1"]


@pytest.mark.parametrize(
    ("script", "arguments", "printed"),
    [
        ("next_turn.py", ["--tokens", "30000"], "Next turn"),
        ("steps.py", ON_CPU, "4 sequences"),
        ("replay.py", [], "optimum"),
        ("long_prompt.py", ["300", *ON_CPU], "planned_ram_mib"),
        ("prompt_cache.py", ["300", *ON_CPU], "short_extra_ms"),
    ],
)
def test_it_runs_on_a_tiny_model(script, arguments, printed):
    command = [sys.executable, BENCHMARKS / script, tiny_file("qwen3moe"), *arguments]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert printed in ended.stdout
