"""The real SmolVLM, which is downloaded on first use, through real clients."""

import base64
import io
from contextlib import closing

import anthropic
import openai
import PIL.Image
import PIL.ImageDraw
import pytest
import transformers
from support.prepare import SMOLVLM, download

from outcrop.api.runtime import Runtime
from outcrop.chat.conversation import Conversation
from outcrop.config import Config, Serving
from outcrop.server.app import Server

QUESTION = "What color is this image? Answer in one word."
OTHER = {"red": "blue", "blue": "red"}


@pytest.fixture(scope="module")
def server():
    with Server(Serving(port=0)) as server, closing(Runtime(SMOLVLM, Config(device="cpu"))) as runtime:
        server.serve(runtime)
        yield server


def in_base64(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def ask_openai(server, image, question):
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{in_base64(image)}"}}
    messages = [{"role": "user", "content": [part, {"type": "text", "text": question}]}]
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    reply = client.chat.completions.create(model="m", messages=messages, temperature=0, max_tokens=20)
    return reply.choices[0].message.content


def ask_anthropic(server, image, question):
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(image)}}
    messages = [{"role": "user", "content": [{"type": "text", "text": question}, block]}]
    client = anthropic.Anthropic(base_url=server.url, api_key="none")
    reply = client.messages.create(model="m", messages=messages, max_tokens=20, extra_body={"temperature": 0})
    return reply.content[0].text


@pytest.mark.parametrize("ask", [ask_openai, ask_anthropic])
@pytest.mark.parametrize("colour", OTHER)
def test_it_tells_red_from_blue(server, ask, colour):
    said = ask(server, PIL.Image.new("RGB", (300, 200), colour), QUESTION).lower()
    assert colour in said and OTHER[colour] not in said


def test_it_reads_across_tiles(server):
    image = PIL.Image.new("RGB", (900, 400), "white")
    PIL.ImageDraw.Draw(image).text((60, 120), "Hello Outcrop 42", fill="black", font_size=100)
    assert "Hello Outcrop 42" in ask_openai(server, image, "What is written here?")


@pytest.mark.parametrize("size", [(2048, 1100), (700, 2500)])
def test_the_prompt_has_the_tokens_that_its_own_processor_gives(server, size):
    image = PIL.Image.new("RGB", size)
    content = [{"type": "text", "text": "Look:"}, {"type": "image", "image": image}, {"type": "text", "text": "Well?"}]
    messages = [{"role": "user", "content": content}]
    processor = transformers.AutoProcessor.from_pretrained(download(SMOLVLM), backend="pil")
    expected = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)[0]
    assert list(server.service.runtime.encode_chat(Conversation(messages=messages)).tokens) == list(expected)
