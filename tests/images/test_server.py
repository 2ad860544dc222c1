"""Images through the three protocols and batch files, with their real clients."""

import asyncio
import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from core.cli import main
from core.entrypoints.serving import image_lane
from core.entrypoints.serving.body import MAX_BODY_BYTES
from tests.images.processors import data_url, hf_processor, picture, save_processor, saved
from tests.images.towers import IMAGE, tiny_tower_model
from tests.server.running import KEY, Server
from tests.support import PATIENCE, eventually

FAMILY = "qwen2_5_vl"
CHAT = "/v1/chat/completions"
NEW = 6
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    model = tiny_tower_model(FAMILY, folder)
    save_processor(FAMILY, folder)
    processor = hf_processor(FAMILY, folder)

    def answer(messages, **options):
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        images = [part["image"] for m in messages for part in m["content"] if "image" in part]
        inputs = processor(text=text, images=images, return_tensors="pt", **options)
        with torch.no_grad():
            whole = model.generate(**inputs, max_new_tokens=NEW, do_sample=False)[0].tolist()
        prompt = inputs["input_ids"][0].tolist()
        new = whole[len(prompt) :]
        text = processor.decode(new, True).rstrip("\ufffd")  # Half a character is held back.
        return SimpleNamespace(prompt=prompt, new=new, text=text)

    return SimpleNamespace(folder=folder, answer=answer)


@pytest.fixture(scope="module")
def host():
    """Serves one picture, but not until `is_open` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            server.is_open.wait(PATIENCE)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(saved(picture(20, 45, 1)))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.is_open = [], threading.Event()
        server.is_open.set()
        server.url = f"http://127.0.0.1:{server.server_port}/a.png"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def vision(oracle, host):
    flags = f"""--device cpu --dtype float32 --served-model-name M --enable-prompt-tokens-details
        --allowed-media-domains 127.0.0.1:{host.server_port} --limit-mm-per-prompt {{"image":3}}"""
    with Server(oracle.folder, *flags.split()) as running:
        yield running
        assert "Traceback" not in running.log and "base64" not in running.log


def asking(*parts, text="text"):
    return [{"role": "user", "content": [*parts, {"type": text, "text": "What?"}]}]


def by_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def block(image):
    data = base64.b64encode(saved(image)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


@slow
def test_every_protocol_gives_the_tokens_of_transformers(vision, oracle, host):
    import anthropic

    first, second = picture(50, 20), picture(20, 45, 1)
    expected = oracle.answer(
        asking(*({"type": "image", "image": each} for each in (first, second)))
    )
    count, urls, common = len(expected.prompt), (data_url(first), host.url), {"model": "M"}

    messages = asking(*map(by_url, urls))
    reply = vision.client.chat.completions.create(
        messages=messages,
        max_tokens=NEW,
        temperature=0,
        extra_body={"return_token_ids": True},
        **common,
    )
    assert (reply.prompt_token_ids, reply.choices[0].token_ids) == (expected.prompt, expected.new)
    assert reply.usage.prompt_tokens == count
    details = reply.usage.prompt_tokens_details
    assert details.multimodal_tokens == {"image": expected.prompt.count(IMAGE)}
    assert vision.call("/tokenize", {"messages": messages})[1]["tokens"] == expected.prompt

    parts = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in urls)
    given = common | {"input": asking(*parts, text="input_text"), "truncation": "auto"}
    response = vision.client.responses.create(max_output_tokens=NEW, temperature=0, **given)
    assert (response.output_text, response.usage.input_tokens) == (expected.text, count)
    assert vision.client.responses.input_tokens.count(**given).input_tokens == count

    client = anthropic.Anthropic(base_url=vision.url, api_key=KEY, max_retries=0)
    linked = {"type": "image", "source": {"type": "url", "url": host.url}}
    given = common | {"messages": asking(block(first), linked)}
    message = client.messages.create(max_tokens=NEW, extra_body={"temperature": 0}, **given)
    assert message.content[0].text == expected.text
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
    assert client.messages.count_tokens(**given).input_tokens == count


@slow
def test_an_image_in_the_result_of_a_tool_reaches_the_model(vision):
    def counts(*images):
        use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
        content = [*map(block, images), {"type": "text", "text": "a"}]
        result = {"type": "tool_result", "tool_use_id": "c", "content": content, "is_error": True}
        messages = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        output = [{"type": "input_image", "image_url": data_url(each)} for each in images]
        items = [
            {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": output},
        ]
        _, message = vision.call("/v1/messages", {"messages": messages, "max_tokens": 1})
        _, response = vision.call("/v1/responses", {"input": items, "max_output_tokens": 1})
        usage = message["usage"]
        return usage["input_tokens"] + usage["cache_read_input_tokens"], response["usage"][
            "input_tokens"
        ]

    assert np.subtract(counts(picture(40, 40)), counts(picture(16, 16))).tolist() == [25 - 4] * 2


@slow
def test_a_request_has_its_own_processor_options(vision, oracle):
    image, options = picture(64, 64), {"size": {"shortest_edge": 64, "longest_edge": 300}}
    expected = oracle.answer(asking({"type": "image", "image": image}), **options)
    body = {"messages": asking(by_url(data_url(image))), "mm_processor_kwargs": options}
    _, reply = vision.call(CHAT, body | {"max_tokens": NEW, "temperature": 0})
    assert reply["choices"][0]["message"]["content"] == expected.text
    assert reply["usage"]["prompt_tokens"] == len(expected.prompt)


@slow
def test_a_bad_part_gets_a_short_400_and_the_others_their_answers(vision):
    good = by_url(data_url(picture(400, 300)))
    cut = by_url(good["image_url"]["url"][:100_022])
    cases = {
        "Image 2 cannot be used: it cannot be decoded": [good, cut],
        "not an image": [by_url("data:image/png;base64,AAAA")],
        "At most 3 image(s)": [good] * 4,
        "--allowed-media-domains": [by_url(f"{vision.url}/health")],
        "--allowed-local-media-path": [{"type": "image", "path": __file__}],
        "no image in it": [{"type": "image_url", "image_url": {"uri": "A" * 100_000}}],
        "it is a list": [{"type": "image", "image": [[1, 2], [3, 4]]}],
        "no video": [{"type": "video_url", "video_url": cut["image_url"]}],
        "no audio": [{"type": "input_audio", "input_audio": {"data": "A" * 100_000}}],
    }

    def ask(parts):
        return vision.call(CHAT, {"messages": asking(*parts), "max_tokens": NEW, "temperature": 0})

    with ThreadPoolExecutor(8) as pool:
        answers = list(
            pool.map(ask, [each for parts in cases.values() for each in (parts, [good])])
        )
    for reason, (status, answer) in zip(cases, answers[::2], strict=True):
        assert status == 400 and reason in answer["error"]["message"]
        assert len(answer["error"]["message"]) < 300
    assert all(answer["choices"] == ask([good])[1]["choices"] for _, answer in answers[1::2])


@slow
def test_only_images_may_make_a_body_larger(vision):
    photo = data_url(picture(30, 20)) + " " * MAX_BODY_BYTES
    assert vision.call(CHAT, {"messages": asking(by_url(photo)), "max_tokens": 1})[0] == 200
    body = {"messages": asking(by_url(photo.strip())), "user": photo}
    assert vision.call(CHAT, body)[0] == 413


@slow
def test_slow_fetches_leave_text_alone(vision, host):
    host.is_open.clear()
    host.asked.clear()
    body = {"messages": asking(by_url(host.url)), "max_tokens": 1}
    waiting = [vision.begin(CHAT, body) for _ in range(image_lane.THREADS + 2)]
    eventually(lambda: len(host.asked) == image_lane.THREADS)
    for others in {}, {"user": '"tools"'}, {"user": "a" * (2 << 20)}:
        assert vision.call(CHAT, {"messages": asking(), "max_tokens": 1} | others)[0] == 200
    assert len(host.asked) == image_lane.THREADS
    host.is_open.set()
    assert [each.getresponse().status for each in waiting] == [200] * len(waiting)


@slow
def test_a_batch_file_may_hold_images(oracle, tmp_path):
    image = picture(50, 20)
    lines = [
        {
            "custom_id": name,
            "url": CHAT,
            "body": {"messages": asking(by_url(url)), "max_tokens": NEW, "temperature": 0},
        }
        for name, url in [("a", data_url(image) + " " * MAX_BODY_BYTES), ("b", "data:;base64,AA")]
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    flags = f"--device cpu --dtype float32 -i {tmp_path}/in -o {tmp_path}/out"
    assert main(["run-batch", "--model", str(oracle.folder), *flags.split()]) == 1
    results = map(json.loads, (tmp_path / "out").read_text().splitlines())
    responses = {each["custom_id"]: each["response"] for each in results}
    expected = oracle.answer(asking({"type": "image", "image": image})).text
    assert responses["a"]["body"]["choices"][0]["message"]["content"] == expected
    assert responses["b"]["status_code"] == 400


def test_images_wait_while_open_requests_fill_the_memory():
    request = SimpleNamespace(
        images=[SimpleNamespace(digest=b"", nbytes=image_lane.MAX_HELD_BYTES)]
    )
    pictured, plain = (
        json.dumps({"input": asking(*parts)}).encode() for parts in ([by_url("")], [])
    )

    async def scenario(lane, pool):
        with lane.holding([request]):
            waiting = asyncio.create_task(lane.read(pictured, len, pool))
            for _ in range(50):
                assert await lane.read(plain, len, pool) == 1
            assert not waiting.done()
        assert await waiting == 1
        lane.close()

    with ThreadPoolExecutor(1) as pool:
        asyncio.run(scenario(image_lane.ImageLane(True), pool))
