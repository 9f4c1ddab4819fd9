"""Builds llama.cpp and downloads the published models, which the tests otherwise do when they first need them.

scripts/test runs it beside the linters, so that no test process waits for another one's build.
"""

from concurrent.futures import ThreadPoolExecutor

from outcrop.convert.metadata import read_config
from outcrop.files import no_progress
from outcrop.files.hub.repository import fetch
from support import llamacpp

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def download(repo):
    """Returns the folder of its safetensors."""
    return fetch(repo, None, no_progress, read_config)


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        downloads = pool.map(download, (GRANITE, SMOLLM, SMOLVLM))
        llamacpp.driver()
        list(downloads)
