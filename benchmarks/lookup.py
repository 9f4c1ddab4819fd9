"""Times a real model with drafts and without: repeating a file with a small edit, and writing something new.

python benchmarks/lookup.py MODEL [option=value ...]      options as for outcrop.Engine
"""

import sys
from pathlib import Path

from common import parse, show

import outcrop

CODE = Path(outcrop.__file__).with_name("errors.py").read_text()
TASKS = {
    "edit": f"```python\n{CODE}```\nRename ModelError to FileError. Reply with the whole file, and nothing else.",
    "story": "Write a long story about a lighthouse keeper.",
}


def main(model, *options):
    result, texts = {}, {}
    with (
        outcrop.Engine(model, quiet=True, spec=0, **parse(options)) as plain,
        outcrop.Engine(model, quiet=True, **parse(options)) as drafting,
    ):
        for _ in range(5):  # in turns, and the best of each
            for task, prompt in TASKS.items():
                for name, engine in (("plain", plain), ("drafts", drafting)):
                    chunks = list(engine.chat([{"role": "user", "content": prompt}], temperature=0, max_tokens=256))
                    timings, texts[task, name] = chunks[-1].timings, "".join(chunk.text for chunk in chunks)
                    speed = 1e3 * (timings.predicted_n - 1) / timings.predicted_ms
                    result[f"{task}_{name}_tps"] = max(result.get(f"{task}_{name}_tps", 0), speed)
                result[f"{task}_right"] = timings.draft_n_accepted, timings.draft_n, timings.predicted_n
                result[f"{task}_same_text"] = texts[task, "plain"] == texts[task, "drafts"]
    show(result)


if __name__ == "__main__":
    main(*sys.argv[1:])
