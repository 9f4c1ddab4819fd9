"""The worker's own process. For each line with a text as JSON, it writes a line with that text's blocks as JSON."""

import json
import sys

from outcrop.server.markdown.tree import blocks

for line in sys.stdin.buffer:
    print(json.dumps(blocks(json.loads(line)), separators=(",", ":")), flush=True)
