import base64
import subprocess
import sys

import httpx
import numpy as np
import openai
import peft
import pytest
import torch

from intarsia.client import decode_rows, encode_rows, json_body, multipart_body
from intarsia.server.settings import Settings
from tests.support.adapted import save_adapter
from tests.support.payloads import encoded
from tests.support.reference import TOLERANCE
from tests.support.serving import serve_in_thread
from tests.support.tiny_encoder import KERNEL, signal_part

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}


def as_json(url, body):
    return httpx.post(url, json=json_body(body)).json()


def as_form(url, body):
    content, headers = multipart_body(body)
    return httpx.post(url, content=(content[at : at + 37] for at in range(0, len(content), 37)), headers=headers).json()


@pytest.fixture(scope="module")
def everything(start, folder_of, reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    tuned = save_adapter(
        folder_of("llama"),
        folder,
        peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"]),
        save_embedding_layers=False,
    )
    llm = start(
        enable_lora=True,
        lora_modules={"tuned": folder},
        soft_prompts={"soft": reference.random_rows(3, 5)},
        encoders=["tests.support.tiny_encoder:SIGNAL"],
        chat_template="{% for part in messages[0].content %}{{ part.text }}{% endfor %}",
    )
    with serve_in_thread(
        llm._service, Settings(["tiny"], enable_embed_tokens=True, enable_hidden_states_layer=True)
    ) as url:
        yield url, tuned


@pytest.mark.parametrize("post", [as_json, as_form])
@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_every_feature_in_one_request(everything, reference, post, route):
    (url, tuned), signal, rows = (
        everything,
        np.ones((5, 3), np.float32),
        torch.tensor(reference.random_rows(9)).bfloat16(),
    )
    parts = [{"type": "soft_prompt", "name": "soft"}, signal_part(signal), {"type": "prompt_embeds", "data": rows}]
    prompt = {"prompt_parts": parts} if route == "completions" else {"messages": [{"role": "user", "content": parts}]}
    options = {"model": "tuned", "latent_steps": 2, "return_hidden_states": "all", "hidden_states_layer": 1}
    answer = post(f"{url}/v1/{route}", GREEDY | prompt | options)
    fed = tuned.with_latent_steps(np.concatenate([reference.random_rows(3, 5), signal @ KERNEL, rows.float()]), 2)
    [choice], tokens = answer["choices"], tuned.generate(fed, 4)
    assert (answer["model"], choice["token_ids"], answer["usage"]["prompt_tokens"]) == ("tuned", tokens, 17)
    np.testing.assert_allclose(
        decode_rows(choice["hidden_states"]), tuned.states(tuned.rows(fed, tokens[:-1]), 1), 0, TOLERANCE
    )


def test_adapters_are_listed_and_token_rows_are_given(everything, reference):
    cards = httpx.get(f"{everything[0]}/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("tiny", None), ("tuned", "tiny")]
    answer = as_json(f"{everything[0]}/v1/embed_tokens", {"input": np.array([4, 299])})
    np.testing.assert_array_equal(decode_rows(answer["embeds"]), reference.embed([4, 299]))
    answer = as_json(f"{everything[0]}/v1/embed_tokens", {"input": [4, 299], "model": "tuned"})
    np.testing.assert_allclose(decode_rows(answer["embeds"]), everything[1].embed([4, 299]), 0, 1e-6)


def test_what_reveals_weights_is_off_unless_enabled(url):
    assert "--enable-embed-tokens" in as_json(f"{url}/v1/embed_tokens", {"input": "a"})["error"]["message"]
    body = {"prompt": "a", "return_hidden_states": "last", "hidden_states_layer": 0}
    assert "--enable-hidden-states-layer" in as_json(f"{url}/v1/completions", body)["error"]["message"]


def test_embeddings_through_the_openai_client(url, llm, reference):
    ids, rows = llm.get_tokenizer().encode("Hello"), reference.random_rows(20)
    last, mean = reference.states(reference.embed(ids))[-1], reference.states(rows).mean(0)
    with openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client:
        answer = client.embeddings.create(model="tiny", input=["Hi", "Hello"])
        extra = {"prompt_embeds": encode_rows(rows), "pooling": "mean", "normalize": False}
        [of_rows] = client.embeddings.create(model="tiny", input="", encoding_format="float", extra_body=extra).data
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            client.embeddings.create(model="tiny", input=ids, dimensions=8)
    assert ([item.index for item in answer.data], answer.usage.prompt_tokens) == ([0, 1], 9)
    np.testing.assert_allclose(answer.data[1].embedding, last / np.linalg.norm(last), 0, 1e-4)
    np.testing.assert_allclose(of_rows.embedding, mean, 0, 1e-4)


def test_a_form_as_other_clients_send_it(url, reference):
    rows, route = reference.random_rows(9), f"{url}/v1/completions"
    request = httpx.Request("POST", route, json=GREEDY | {"prompt_embeds": "attachment:rows"}).content.decode()
    files = {"rows": ("rows.pt", base64.b64decode(encoded(rows)))}
    assert httpx.post(route, data={"request": request}, files=files).json()["choices"][0][
        "token_ids"
    ] == reference.generate(rows, 4)
    content, headers = multipart_body({"prompt_embeds": rows})
    for how, message in (
        ({"files": files}, "needs a field named request"),
        ({"data": {"request": request}, "files": {"other": b""}}, "no field named 'rows'"),
        ({"content": content[:-60], "headers": headers}, "ends too early"),
        ({"content": b"junk\r\n\r\n", "headers": headers}, "multipart form"),
        ({"content": content, "headers": {"Content-Type": "multipart/form-data"}}, "boundary"),
    ):
        assert message in httpx.post(route, **how).json()["error"]["message"]


def test_the_client_helper_loads_no_jax():
    code = "import sys, intarsia.client as c; "
    code += "print(c.decode_rows(c.encode_rows([[1.5]])), {'jax', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[[1.5]] set()"
