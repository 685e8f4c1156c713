import numpy as np
import pytest

from intarsia import InputError
from tests.support.payloads import encoded
from tests.support.reference import greedy
from tests.support.tiny import HIDDEN
from tests.support.tiny_vision import IMAGE, picture


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def rows_part(rows):
    return {"type": "prompt_embeds", "data": encoded(rows)}


def test_text_gives_the_ids_of_transformers_template(llm):
    chats = [
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi <prompt_embeds> é"}],
        [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}],
    ]
    for how in ({"add_generation_prompt": True}, {"add_generation_prompt": False, "continue_final_message": True}):
        expected = llm.get_tokenizer().apply_chat_template(chats, **how)["input_ids"]
        assert [output.prompt_token_ids for output in llm.chat(chats, greedy(1), **how)] == expected


def test_rows_stand_in_any_message_of_a_text_model(llm, reference):
    first, second, ids = reference.random_rows(5), reference.random_rows(3, 1), llm.get_tokenizer()
    chat = [
        {"role": "system", "content": [rows_part(first)]},
        *user("a", rows_part(second), {"type": "text", "text": "b"}),
    ]
    texts = [ids.encode(text, add_special_tokens=False) for text in ("<s>system:", "</s><s>user:a\n", "\nb</s><s>")]
    reference.assert_same(llm.chat(chat, greedy())[0], reference.rows(texts[0], first, texts[1], second, texts[2]))


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "at least one message"),
        ([{"content": "a"}], {}, r"messages\[0\] must be an object with a role"),
        (user({"type": "file"}), {}, r"messages\[0\].content\[0\] must have one of these"),
        (user({"type": "prompt_embeds"}), {}, "needs 'data'"),
        (user({"type": "text", "text": "a", "image_url": "b"}), {}, "its 'image_url' would be lost"),
        ([{"role": "user", "content": np.ones((2, HIDDEN))}], {}, "must be text or a list of parts"),
        (user(picture(8, 8)), {}, "only text and rows"),
        (user(rows_part(np.ones((1, HIDDEN)))), {"chat_template": "{{ 1 }}"}, r"leaves out messages\[0\].content\[0\]"),
        (user(rows_part(np.ones((1, HIDDEN)))), {"chat_template": "{{ messages[0].content * 2 }}"}, "repeats"),
        (user("a"), {"chat_template": "{{ raise_exception('Roles must alternate') }}"}, "Roles must alternate"),
        (user("a"), {"continue_final_message": True}, "add_generation_prompt"),
    ],
)
def test_refusals(llm, messages, options, message):
    with pytest.raises(InputError, match=message):
        llm.chat(messages, **options)


def test_parts_in_any_mix(vision_of):
    (llm, reference), images = vision_of("qwen"), [picture(40, 20), picture(20, 30)]
    word = reference.model.get_input_embeddings().weight[llm.get_tokenizer().encode("and")[1:]]
    parts = user({"image_pil": images[0]}, rows_part(word), llm.encode_images(images[1])[0].to_part(), "?")
    [output] = llm.chat(parts, greedy(3))
    text = "user: <start><image><end>and<start><image><end>?\nassistant:"
    ids = output.prompt_token_ids
    ids[ids.index(0) : ids.index(0) + 3] = llm.get_tokenizer().encode("and")[1:]
    reference.assert_same(output, text, images, count=3)


def test_typed_placeholders_place_images_only_when_the_counts_agree(vision_of):
    (llm, _), image = vision_of("llava"), np.ones((2, HIDDEN))

    def shown(*parts, **options):
        parts = [{"image_embeds": part} if part is image else part for part in parts]
        ids = llm.chat(user(*parts), greedy(1), **options)[0].prompt_token_ids
        return "".join("#" if token == IMAGE else llm.get_tokenizer().decode(token) for token in ids)

    assert shown(image, "a<image>b") == "<s>user: a##b\nassistant:"
    assert shown("a<image>b<image>", image) == "<s>user: a<image>b<image>##\nassistant:"
    assert shown("a<image>") == "<s>user: a<image>\nassistant:"
    assert shown("a", image, "b", chat_template="{{ messages[0].content }}") == "<s>##\na\nb"


def test_a_uuid_never_yields_other_content(vision_of):
    llm, (first, second) = vision_of("llava")[0], np.random.default_rng(0).normal(size=(2, 3, HIDDEN))

    def ask(rows, uuid):
        part = {"type": "image_embeds", "image_embeds": None if rows is None else encoded(rows), "uuid": uuid}
        llm.reset_prefix_cache()
        return llm.chat(user(part), greedy(1))[0].outputs[0].logprobs

    with pytest.raises(InputError, match="not held"):
        ask(None, "mine")
    assert ask(first, "mine") == ask(None, "mine") == ask(first, None) != ask(second, None)
    with pytest.raises(InputError, match="not held"):
        llm.generate(
            {
                "prompt": "<image>",
                "multi_modal_data": {"image": None},
                "multi_modal_uuids": {"image": "mine"},
                "cache_salt": "other",
            }
        )
    assert ask(second, "mine") == ask(second, None)
    with pytest.raises(InputError, match="different contents"):
        ask(None, "mine")


def test_a_developer_message_is_a_system_one_to_a_template_that_knows_no_such_role(llm):
    assert llm.chat([{"role": "developer", "content": "a"}], greedy(1))[0].prompt == "<s>system:a</s><s>"
