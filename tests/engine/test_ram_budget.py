"""A published model under a RAM budget, in a process of its own so that its peak can be measured."""

import json
import subprocess
import sys

from outcrop.opening import locate

PROGRAM = """
import json, re, sys
from contextlib import closing
from pathlib import Path
from outcrop.api.runtime import Runtime
from outcrop.api.stream import Stream
from outcrop.config import Config
config = Config(device="cpu", deterministic=True, max_context=1024, prefill=64, **json.loads(sys.argv[2]))
with closing(Runtime(sys.argv[1], config)) as runtime:
    plan = runtime.loop.loaded.plan
    prompt = runtime.encode("Granite, basalt and slate are rocks. " * 15)
    *chunks, last = Stream(runtime.prepare(prompt, temperature=0, max_tokens=8))
    peak_kib = int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
    print(json.dumps({
        "text": "".join(chunk.text for chunk in chunks), "peak": 1024 * peak_kib,
        "planned": plan.ram, "on_disk": plan.ssd_bytes, **vars(last.timings),
    }))
"""


def test_granite_gives_the_same_answer_within_a_budget():
    path = locate("ibm-granite/granite-3.1-1b-a400m-instruct")

    def run(**options):
        command = [sys.executable, "-c", PROGRAM, path, json.dumps(options | {"prompt_cache": 0})]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    whole, short = run(), run(resident_budget_gib=0.4)
    assert short["text"] == whole["text"] != "" and short["prompt_n"] > 2 * 64
    assert whole["expert_disk_bytes"] == 0 < short["expert_disk_bytes"] == short["on_disk"]
    assert short["os_read_bytes"] < 1.1 * short["expert_disk_bytes"]
    assert short["peak"] < 1.1 * short["planned"] < 0.6 * whole["peak"]
