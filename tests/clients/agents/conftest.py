"""A server with the real SmolLM2. It is too small to choose a tool, so a grammar can have it write a call."""

import json
from dataclasses import dataclass, field

import pytest

from intarsia import LLM
from intarsia.server.app import create_app
from intarsia.server.launcher import TimedServer
from intarsia.server.settings import Settings
from tests.support.buckets import one_bucket
from tests.support.reference import REAL_MODEL
from tests.support.scripted import saying
from tests.support.serving import running

SETTINGS = Settings(
    ["smol", "gpt-5.5"],
    api_key=["key"],
    enable_auto_tool_choice=True,
    tool_call_parser="hermes",
    enable_prompt_tokens_details=True,
)


@dataclass
class ScriptedApp:
    """Notes each request for an answer, and adds `added_fields` to it, and a grammar as long as `script` has texts."""

    llm: LLM
    url: str = ""
    script: list = field(default_factory=list)
    added_fields: dict = field(default_factory=dict)
    bodies: list = field(default_factory=list)
    statuses: list = field(default_factory=list)

    def __post_init__(self):
        self._app = create_app(self.llm._service, SETTINGS)

    async def __call__(self, scope, receive, send):
        if scope.get("method") != "POST" or scope["path"] not in ("/v1/messages", "/v1/responses"):
            return await self._app(scope, receive, send)
        chunks = [await receive()]
        while chunks[-1].get("more_body"):
            chunks.append(await receive())
        body = json.loads(b"".join(chunk["body"] for chunk in chunks))
        self.bodies.append(body)
        body = body | self.added_fields
        if self.script:
            body = body | saying(self.llm, self.script[0])
        unread = [{"type": "http.request", "body": json.dumps(body).encode()}]

        async def receive_again():
            return unread.pop() if unread else await receive()

        async def send_and_note(message):
            if message["type"] == "http.response.start":
                self.statuses.append(message["status"])
                if self.script and message["status"] == 200:
                    del self.script[0]
            await send(message)

        await self._app(scope, receive_again, send_and_note)


@pytest.fixture(scope="session")
def scripted_app():
    with one_bucket():
        llm = LLM(REAL_MODEL, max_num_seqs=2, max_num_batched_tokens=64, use_tqdm_on_load=False)
    app = ScriptedApp(llm)
    with running(TimedServer(app, 30, log_config=None, log_level="warning")) as app.url:
        yield app


@pytest.fixture
def server(scripted_app):
    scripted_app.script, scripted_app.bodies, scripted_app.statuses = [], [], []
    scripted_app.added_fields = {}
    return scripted_app
