#!/usr/bin/env python3
"""Print the README's table of card and RAM against the Flash-Next file to choose.

Each cell is the largest published file for which `outcrop plan --vram-budget-gib V --ram-gib R` says that it fits. The
files are headers with the published shapes and the published types of each layer's experts, so nothing is downloaded.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

import make_model
from make_model import MIXES, spread

from outcrop.config import Config
from outcrop.files.gguf import ModelFile
from outcrop.memory.plan.verdict import judge
from outcrop.runner.devices import plan_only

LAYERS = 48
HEAD_ROWS = 20000003
ISTA = MIXES["iq3_xxs"]
UNSLOTH = MIXES["q4_k_xl"]
# The smallest comes first. The dense weights' types are a mix that comes to about the published size.
FILES = {
    "Q2_0": ISTA | {"gate": spread(Q2_0=48), "down": spread(Q2_0=48), "dense": ["IQ3_S", "IQ4_XS", "Q4_K"]},
    "IQ2_XS": ISTA
    | {"gate": spread(IQ2_S=34, IQ2_XXS=11, IQ1_M=3), "down": spread(Q2_0=48), "dense": ["IQ3_S", "IQ4_XS", "Q4_K"]},
    "IQ3_XXS": ISTA,
    "IQ3_S": ISTA
    | {
        "gate": spread(IQ2_S=20, IQ3_XXS=17, IQ3_S=10, IQ4_XS=1),
        "down": spread(IQ4_NL=39, Q2_0=9),
        "dense": ["Q6_K", "Q5_K", "Q6_K"],
    },
    "UD-IQ4_XS": UNSLOTH | {"gate": spread(IQ3_S=47, IQ4_XS=1), "down": spread(IQ4_NL=43, Q8_0=5)},
    "UD-Q4_K_XL": UNSLOTH,
}


def write_header(quant: str, path: Path) -> Path:
    table = make_model.tensors(LAYERS, FILES[quant], 16 * HEAD_ROWS)
    with path.open("wb") as file:
        header = make_model.header(make_model.metadata(LAYERS, HEAD_ROWS), table)
        file.truncate(file.write(header) + table[-1].start + table[-1].size)
    return path


def cell(files: dict[str, ModelFile], vram_gib: float, ram_gib: float) -> str:
    config = Config(device="cuda", vram_budget_gib=vram_gib) if vram_gib else Config(device="cpu")
    for quant, file in reversed(files.items()):
        plan = plan_only(file, config, ram_gib)
        if judge(plan, config, {}).fits:
            return quant
    return f"{quant}, with {plan.ssd_bytes / 1e9:.0f} GB on the disk"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vram", type=float, nargs="+", default=[8, 12, 16, 24], help="GiB; 0 is no card")
    parser.add_argument("--ram", type=float, nargs="+", default=[16, 32, 48, 64, 96], help="GiB")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as opened:
        paths = {quant: write_header(quant, Path(folder, f"{quant}.gguf")) for quant in FILES}
        files = {quant: opened.enter_context(ModelFile(path)) for quant, path in paths.items()}
        print("| Card |", " | ".join(f"{ram:g} GB of RAM" for ram in args.ram), "|")
        print("|---" * (len(args.ram) + 1) + "|")
        for vram in args.vram:
            cells = [cell(files, vram, ram) for ram in args.ram]
            print(f"| {f'{vram:g} GB' if vram else 'None'} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
