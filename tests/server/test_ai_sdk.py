"""Vercel's AI SDK, set up as docs/clients.md says. `scripts/install-clients` installs it."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import llamacpp
from support.apis import prompts, says, xml_call

MANUAL = Path(__file__).parents[2] / "docs/clients.md"
CLIENTS = llamacpp.CACHE / "clients"
# A tool round and then a second question, both whole and streamed. It prints the answers and the types of item sent.
PROGRAM = """
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const sent = new Set(), answers = [], send = globalThis.fetch;
globalThis.fetch = (url, request) => {
  for (const item of JSON.parse(request.body).input) sent.add(item.type);
  return send(url, request);
};
const inputSchema = z.object({ path: z.string() });
const tools = { read: tool({ inputSchema, execute: async ({ path }) => `in ${path}` }) };
for (const ask of [generateText, streamText]) {
  const messages = [];
  for (const content of ["Read a.txt", "Thanks"]) {
    messages.push({ role: "user", content });
    const result = await ask({ model, messages, tools, stopWhen: stepCountIs(3), maxRetries: 0 });
    answers.push(await result.text);
    messages.push(...(await result.responseMessages));
  }
}
console.log(JSON.stringify({ answers, sent: [...sent] }));
"""


def test_the_default_openai_provider_holds_a_conversation(client, engine, monkeypatch):
    if not (CLIENTS / "node_modules/@ai-sdk/openai").exists() or not shutil.which("node"):
        pytest.skip("The AI SDK is not installed. Run scripts/install-clients.")
    call, submit = "On it.\n\n" + xml_call("read", path="a.txt"), engine.submit

    def answer(request, emit):
        prompt = client.runtime.tokenizer.decode(request.prompt)
        says(engine, "Welcome." if "Thanks" in prompt else "Done." if "in a.txt" in prompt else call)
        return submit(request, emit)

    monkeypatch.setattr(engine, "submit", answer)
    set_up = re.search("```js\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    program = set_up.replace("http://127.0.0.1:8080", client.server.url) + PROGRAM
    done = subprocess.run(
        ["node", "--input-type=module"], input=program, cwd=CLIENTS, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    assert (printed["answers"], "item_reference" in printed["sent"]) == (["Done.", "Welcome."] * 2, True)
    first, second, third = prompts(client)[:3]
    assert second.startswith(f"{first}Hm.\n</think>\n\n{call}<|im_end|>") and "Done." in third
    assert prompts(client)[3:] == [first, second, third]
