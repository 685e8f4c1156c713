"""/v1/responses with a model that reasons after its answer has begun."""

from intarsia.server.routes.responses.inputs import messages_of
from intarsia.serving.reasoning.thinking import ReasoningFormat, Thinking


def test_reasoning_that_comes_late_is_counted_and_can_be_sent_back(llm):
    tags = ReasoningFormat("<think>", "</think>", may_recur=True)
    thinking = Thinking(tags, llm._service.tokenizer)
    thought = [thinking.start_id, 7, 8, thinking.end_id]
    assert thinking.count_reasoning([5, 6, *thought, 9, *thought[:2]], is_open=False) == 6

    first, second = ({"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]} for text in "ab")
    [turn] = messages_of([first, {"type": "function_call", "name": "f", "arguments": "{}", "call_id": "1"}, second])
    assert turn["reasoning"] == "a\nb" and len(turn["tool_calls"]) == 1
