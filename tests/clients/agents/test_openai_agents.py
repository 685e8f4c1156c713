"""The OpenAI Agents SDK runs a tool, whole and streamed."""

import asyncio

import openai
import pytest

from tests.support.scripted import hermes_call

pytestmark = pytest.mark.clients


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_calls_a_function_and_answers(server, stream):
    import agents

    agents.set_tracing_disabled(True)
    cities = []

    @agents.function_tool
    def weather(city: str) -> str:
        """Tells the weather in a city."""
        cities.append(city)
        return "It snows."

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0) as client:
            agent = agents.Agent(name="a", tools=[weather], model=agents.OpenAIResponsesModel("smol", client))
            if not stream:
                return await agents.Runner.run(agent, "How is the weather in Zürich?")
            result = agents.Runner.run_streamed(agent, "How is the weather in Zürich?")
            async for _ in result.stream_events():
                pass
            return result

    server.script = [hermes_call("weather", city="Zürich"), "Snow."]
    assert (asyncio.run(run()).final_output, cities) == ("Snow.", ["Zürich"])
    assert server.bodies[1]["input"][-1]["output"] == "It snows."
