"""TRL's GRPO trains the real SmolLM2 against the server. TRL is imported late, so that the tests collect without it."""

import runpy
import statistics

import peft
import pytest
import torch

from tests.support.docs import ROOT
from tests.support.reference import REAL_MODEL, TOLERANCE

pytestmark = pytest.mark.clients


def share_of_digits(completions, **_):
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def server_mode_trainer(url, folder, peft_config):
    import datasets
    import trl

    config = trl.GRPOConfig(
        output_dir=str(folder),
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        model_init_kwargs={"dtype": "float32"},
        max_steps=10,
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=4,
        temperature=0.9,
        learning_rate=2e-3,
        lr_scheduler_type="constant",
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        logging_steps=1,
    )
    prompts = datasets.Dataset.from_dict({"prompt": ["The answer is", "My favourite is", "It was", "We have"]})
    return trl.GRPOTrainer(REAL_MODEL, share_of_digits, config, prompts, peft_config=peft_config)


def assert_rises(rewards, by):
    print("rewards:", [round(reward, 2) for reward in rewards])
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + by


def test_server_mode_trains_an_adapter(url, tmp_path):
    trainer = server_mode_trainer(url, tmp_path, peft.LoraConfig(r=8, target_modules="all-linear"))
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "reward" in entry]
    assert_rises([step["reward"] for step in steps], by=0.3)
    # At each step, TRL compares the server's logprobs with those of its own model.
    difference = max(step["sampling/sampling_logp_difference/max"] for step in steps)
    print("largest difference of logprobs:", difference)
    assert difference < TOLERANCE


@pytest.mark.parametrize("peft_config", [None, peft.LoraConfig(r=8, use_dora=True)], ids=["whole", "dora"])
def test_training_that_needs_nccl_stops_before_its_first_step(url, tmp_path, peft_config):
    with pytest.raises(RuntimeError, match="has no weight-transfer engine"):
        server_mode_trainer(url, tmp_path, peft_config)


def test_the_example_learns_from_rows_that_both_sides_see_alike(url, monkeypatch):
    monkeypatch.setenv("SERVER_URL", url)
    example = runpy.run_path(str(ROOT / "examples" / "grpo_with_rows.py"))
    # An answer that ignores the row is right a quarter of the time.
    assert_rises(example["rewards"], by=0.3)
    assert statistics.mean(example["rewards"][-3:]) > 0.6

    trainer = example["trainer"]
    rollouts = example["roll_out"](["7"], trainer)
    with torch.no_grad():
        logits = trainer.model.eval()(torch.tensor(rollouts["prompt_ids"])).logits[:, -1]
    expected = logits.log_softmax(-1).gather(1, torch.tensor(rollouts["completion_ids"]))
    torch.testing.assert_close(torch.tensor(rollouts["logprobs"]), expected, rtol=0, atol=TOLERANCE)
