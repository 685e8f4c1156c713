"""Mixed traffic for a soak: each kind of request, sound or not, and the check of its answer."""

import http.client
import json
import socket
import time
from contextlib import closing
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import numpy as np

from intarsia.client import encode_rows, json_body, multipart_body
from tests.support.payloads import encoded, npy_file
from tests.support.tiny_audio import as_file, clip

HANG_SECONDS = 120
JSON = {"Content-Type": "application/json"}
SHARES = {"checked": 0.35, "varied": 0.2, "malformed": 0.1, "hang-up": 0.07, "slow reader": 0.02, "overflow": 0.05}
SHARES |= {"reaching in": 0.12, "conversation": 0.05, "speech": 0.035, "control": 0.005}


@dataclass
class Outcome:
    kind: str
    status: int | None = None  # None if the client left first
    parts: list = field(default_factory=list)
    tokens: list = field(default_factory=list)


class Traffic:
    def __init__(self, url, width, scale, attending_layer, model_folder):
        self._address, self._width, self._scale = urlsplit(url), width, scale
        self._attending_layer, self._model_folder = attending_layer, model_folder
        self._clips = [as_file(clip(0.05, seed)) for seed in range(4)]
        self._openings = [self._rows(np.random.default_rng(seed), 17) for seed in range(4)]

    def send(self, seed):
        """Raises if the answer is of the wrong kind, or does not come."""
        draw = np.random.default_rng(seed)
        outcome = Outcome(str(draw.choice(list(SHARES), p=list(SHARES.values()))))
        with closing(http.client.HTTPConnection(self._address.netloc, timeout=HANG_SECONDS)) as connection:
            getattr(self, "_" + outcome.kind.replace("-", "_").replace(" ", "_"))(connection, draw, outcome)
        return outcome

    def _checked(self, connection, draw, outcome, pause=0.0):
        """Greedy, so that transformers can say what is right."""
        outcome.parts, body = self._prompt(draw)
        count, streams = int(draw.integers(1, 20)), bool(pause or draw.random() < 0.4)
        body |= {"temperature": 0, "max_tokens": count, "ignore_eos": True, "return_token_ids": True, "stream": streams}
        body["priority"] = int(draw.integers(2))
        response = _post(connection, outcome, {200}, *_framed(body, draw), "completions")
        answers = _events(response, pause) if streams else [json.load(response)]
        outcome.tokens = [token for answer in answers for token in answer["choices"][0]["token_ids"]]
        assert (len(outcome.tokens), answers[-1]["choices"][0]["finish_reason"]) == (count, "length")

    def _slow_reader(self, connection, draw, outcome):
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
        if draw.random() < 0.95:
            return self._checked(connection, draw, outcome, pause=0.05)
        # Megabytes, which no socket's buffer takes in.
        body = {"prompt": list(range(5, 95)), "prompt_logprobs": 20, "n": 32, "max_tokens": 2, "stream": True}
        response = _post(connection, outcome, {200}, *_framed(body, draw), "completions")
        time.sleep(1)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
        assert sum(bool(event["choices"][0]["finish_reason"]) for event in _events(response)) == 32

    def _varied(self, connection, draw, outcome):
        part = {"type": "prompt_embeds", "data": self._rows(draw)}
        chat = {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "Why?"}]}]}
        route, body = _one_of(
            draw, ("completions", self._prompt(draw)[1]), ("chat/completions", chat), ("embeddings", chat)
        )
        if route != "embeddings":
            body |= {"max_tokens": int(draw.integers(2, 20)), "stream": bool(draw.random() < 0.3)} | _one_of(
                draw,
                {"n": 3, "top_p": 0.8, "seed": 1},
                {"prompt_logprobs": 2},
                {"return_hidden_states": "all", "latent_steps": 2},
                {"structured_outputs": {"regex": f"[a-z]{{{draw.integers(1, 9)}}}{draw.integers(10**6)}"}},
                {"stop": ["e", "a"], "frequency_penalty": 1, "bad_words": ["t"]},
                {"cache_salt": str(draw.integers(10**9)), "min_tokens": 2},
            )
        response = _post(connection, outcome, {200}, *_framed(body, draw), route)
        answers = _events(response) if body.get("stream") else [json.load(response)]
        assert answers and all("error" not in one for one in answers)

    def _reaching_in(self, connection, draw, outcome):
        rows, seed = self._rows(draw), int(draw.integers(200))
        placed = {"type": "prompt_embeds", "data": rows, "position_ids": draw.integers(90, size=len(rows)).tolist()}
        named = {"type": "prompt_embeds", "data": self._rows(np.random.default_rng(seed)), "uuid": str(seed)}
        parts = [_one_of(draw, placed, named), {"type": "latent", "steps": int(draw.integers(3))}]
        body = {"prompt_parts": [*parts, {"type": "text", "text": "a"}], "max_tokens": int(draw.integers(1, 9))}
        body |= _one_of(
            draw,
            {"steering": [{"layer": 1, "rows": rows[0]}]},
            {"steering": [{"layer": 1, "rows": rows, "positions": [at % 2 for at in range(len(rows))]}]},
            {"soft_steps": 2, "logprobs": 3},
            {"return_attention": self._attending_layer},
            {"return_hidden_states": "last", "hidden_states_layer": [0, 1, -1]},
            {"use_beam_search": True, "n": 3},
        )
        assert json.load(_post(connection, outcome, {200}, *_framed(body, draw), "completions"))["choices"]

    def _conversation(self, connection, draw, outcome):
        """Two turns on /v1/responses. The first may have been forgotten by then."""
        content = [{"type": "prompt_embeds", "data": self._rows(draw)}]
        body = {"input": [{"role": "user", "content": content}], "max_output_tokens": 3}
        first = json.load(_post(connection, outcome, {200}, *_framed(body, draw), "responses"))
        body = {"input": "a", "previous_response_id": first["id"], "max_output_tokens": 3, "stream": True}
        answer = _post(connection, outcome, {200, 404}, *_framed(body, draw), "responses").read()
        assert outcome.status == 404 or b"event: response.output_item.done" in answer

    def _speech(self, connection, draw, outcome):
        file = _one_of(draw, *self._clips)
        part = {"type": "input_audio", "input_audio": {"data": encoded(file), "format": "wav"}}
        body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 3}
        assert json.load(_post(connection, outcome, {200}, *_framed(body, draw), "chat/completions"))["choices"]

    def _control(self, connection, draw, outcome):
        """None of these changes what the checked requests are to get."""
        soft_prompt = {"name": f"soft {draw.integers(2**63)}"}
        calls = _one_of(
            draw,
            [("/reset_prefix_cache", {})],
            [
                ("/v1/load_soft_prompt", soft_prompt | {"data": self._rows(draw)}),
                ("/v1/unload_soft_prompt", soft_prompt),
            ],
            [("/update_weights_from_disk", {"model_path": str(self._model_folder)})] if self._model_folder else [],
        )
        for route, body in calls:
            _post(connection, outcome, {200}, json.dumps(json_body(body)).encode(), JSON, route).read()

    def _malformed(self, connection, draw, outcome):
        rows, file = self._rows(draw), npy_file(self._rows(draw))
        body = _one_of(
            draw,
            {"prompt_embeds": encode_rows(rows[:, 1:])},
            {"prompt_embeds": encode_rows(rows * np.nan)},
            {"prompt_embeds": encode_rows(rows.astype(int))},
            {"prompt_embeds": encoded(file[: draw.integers(len(file))])},
            {"prompt_embeds": [encode_rows(rows), encoded(draw.bytes(300))]},
            {"prompt_embeds": encode_rows(np.tile(rows, (300, 1)))},
            {"prompt_parts": [{"type": "soft_prompt", "name": "none"}]},
            {"prompt": [10**9]},
            {"prompt": "a", "temperature": -1},
            {"prompt": "a", "structured_outputs": {"regex": "("}},
            {"prompt": "a", "model": "another"},
            {"prompt": {"a": 1}},
        )
        content = json.dumps(body).encode()
        content = content[: draw.integers(len(content))] if draw.random() < 0.15 else content
        assert json.load(_post(connection, outcome, {400, 404}, content, JSON, "completions"))["error"]["message"]

    def _hang_up(self, connection, draw, outcome):
        """Half way through the body, right after it, or after the first event."""
        moment = draw.integers(3)
        body = self._prompt(draw)[1] | {"max_tokens": 60, "ignore_eos": True, "n": 2, "stream": bool(moment == 2)}
        content, headers = _framed(body, draw)
        sent = content if moment else content[: len(content) // 2]
        connection.request("POST", "/v1/completions", sent, headers | {"Content-Length": len(content)})
        if moment == 2:
            with connection.getresponse() as response:
                assert response.readline().startswith(b"data: {")

    def _overflow(self, connection, draw, outcome):
        """Finite rows that may not stay so, after a beginning that sound requests share."""
        rows = self._rows(draw) + np.float32(_one_of(draw, 100, 1e19, 3.4e38)) * np.eye(1, self._width, dtype="f4")
        body = {"prompt_embeds": np.concatenate([_one_of(draw, *self._openings), rows]), "latent_steps": 1}
        json.load(_post(connection, outcome, {200, 400}, *_framed(body, draw), "completions"))

    def _prompt(self, draw):
        ids, rows, opening = draw.integers(5, 250, draw.integers(1, 30)).tolist(), self._rows(draw), self._openings[0]
        joined = np.concatenate([_one_of(draw, *self._openings), rows])
        mixed = [{"type": "prompt_embeds", "data": opening}, {"type": "token_ids", "token_ids": ids}]
        return _one_of(
            draw,
            ([ids], {"prompt": ids}),
            ([joined], {"prompt_embeds": joined}),
            ([rows], {"prompt_embeds": encoded(rows if draw.random() < 0.5 else npy_file(rows))}),
            ([opening, ids, rows], {"prompt_parts": [*mixed, {"type": "prompt_embeds", "data": rows}]}),
        )

    def _rows(self, draw, count=None):
        rows = draw.normal(0, self._scale, (count or draw.integers(1, 24), self._width)).astype(np.float32)
        rows[:, 0] = 0  # see `tiny.make_fragile`
        return rows


def _one_of(draw, *choices):
    return choices[draw.integers(len(choices))]


def _framed(body, draw):
    return multipart_body(body) if draw.random() < 0.3 else (json.dumps(json_body(body)).encode(), JSON)


def _post(connection, outcome, allowed, content, headers, route):
    connection.request("POST", route if route.startswith("/") else f"/v1/{route}", content, headers)
    response = connection.getresponse()
    outcome.status = response.status
    assert response.status in allowed, f"{outcome.kind}: {response.status} {response.read(300)}"
    return response


def _events(response, pause=0.0):
    lines = []
    for line in filter(bytes.strip, response):
        lines.append(line.strip().removeprefix(b"data: "))
        time.sleep(pause)
    assert lines.pop() == b"[DONE]"
    return list(map(json.loads, lines))
