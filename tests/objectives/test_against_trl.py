"""DPO and GRPO beside TRL's, and `eval` beside transformers."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jshard
import jshard.models
from jshard.data.examples import Shape, shared_row
from jshard.models import finetune
from jshard.models.finetuning.objectives.reference import as_bits
from tests.data.samples import json_lines, write, write_tokenizer
from tests.objectives.samples import PAIRS, TEMPLATE, alone
from tests.objectives.test_preferences import PLAIN
from tests.released.surface import run
from tests.scripts.runs import rows, tiny_job

# TRL and its libraries warn of each other.
pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
ON_CPU = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}


def trl_losses(folder, adapter):
    import datasets
    import peft
    import transformers
    import trl

    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, dtype="float32")
    model = load(folder)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    config = trl.DPOConfig(
        **{"output_dir": "trl", "max_steps": 5, "per_device_train_batch_size": 8, **ON_CPU},
        **{"learning_rate": 1e-3, "lr_scheduler_type": "constant", "adam_beta2": 0.95},
        **{"max_grad_norm": 0, "logging_steps": 1, "save_strategy": "no", "optim": "adamw_torch"},
        router_aux_loss_coef=0,  # DPO's loss here has no router's term.
    )
    trainer = trl.DPOTrainer(
        model,
        None if adapter else load(folder),
        args=config,
        train_dataset=datasets.Dataset.from_list(PAIRS),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    )
    losses, compute = [], trainer.compute_loss  # Its logs are rounded.
    trainer.compute_loss = lambda *x, **y: losses.append(compute(*x, **y)) or losses[-1]
    trainer.train()
    return [x.item() for x in losses]


@pytest.mark.parametrize(
    ("preset", "flags"),
    [
        ("llama-tiny", {"cpu_devices": 1}),
        ("llama-tiny", {"cpu_devices": 1, "lora_rank": 4}),
        ("llama-tiny", {"mesh": "stage=2,context=2,data=2", "lora_rank": 4}),
        ("mixtral-tiny", {"mesh": "replica=2,expert=2,model=2"}),
    ],
)
def test_five_steps_of_dpo(preset, flags):
    model = jshard.models.create(preset, layers=2, vocabulary=260)
    tokenizer = write_tokenizer("tokenizer", chat_template=TEMPLATE, pad_token="</s>")
    jshard.models.export(model, "base", tokenizer=tokenizer)
    if adapter := flags.get("lora_rank") and "adapter":
        tuned = jshard.models.add_lora(jshard.models.load("base"), rank=4)
        jshard.models.export(tuned, adapter, adapter=True)
    write("pairs.jsonl", json_lines(PAIRS))
    finetune(model="base", steps=5, out="run", save_every=0, **PLAIN | flags)
    found, expected = [row["loss"] for row in rows(Path("run"))], trl_losses("base", adapter)
    print(found, expected)
    assert expected[-1] < expected[0] - 0.05
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("beta", "is_stale"), [(0, False), (0.3, True)])
def test_grpos_loss_and_gradient(base, beta, is_stale):
    """TRL draws the samples. Stale ones have ratios on both sides of the clipped range."""
    import datasets
    import torch
    import transformers
    import trl

    given = []

    def reward(completion_ids, **_):
        given.extend(sum(x) % 7 for x in completion_ids)
        return given

    config = trl.GRPOConfig(
        **{"output_dir": "trl", "per_device_train_batch_size": 8, "num_generations": 4, **ON_CPU},
        **{"max_completion_length": 6, "beta": beta, "temperature": 0.8},
    )
    prompts = [{"prompt": x} for x in ("One", "Another") for _ in range(4)]
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    trainer = trl.GRPOTrainer(model, reward, config, datasets.Dataset.from_list(prompts))
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer.model.train() and trainer._generate_and_score_completions(prompts)
    inputs["completion_mask"][1::2, 4:] = 0  # as if these had ended
    inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
    if is_stale:
        torch.manual_seed(0)
        inputs["old_per_token_logps"] = inputs["ref_per_token_logps"] + 0.3 * torch.randn(8, 6)
        inputs["ref_per_token_logps"] += 0.5 * torch.randn(8, 6)
    expected = trainer.compute_loss(trainer.model, inputs)
    expected.backward()

    def row(first, key):
        own = slice(first, first + 4)
        pairs = zip(inputs[key][own], inputs["completion_mask"][own], strict=True)
        answers = [x[mask > 0].numpy() for x, mask in pairs]
        prompt = inputs["prompt_ids"][first][inputs["prompt_mask"][first] > 0].numpy()
        if key == "completion_ids":
            found = shared_row(prompt, answers, Shape(32, 4, 16))
            return found | {"rewards": as_bits(given[own])[:, None], "ended": np.zeros(4, int)}
        flat = np.concatenate(answers)
        return as_bits(np.pad(flat, (len(prompt), 32 - len(prompt) - len(flat))))

    def both(key):
        return jax.tree.map(lambda *x: np.stack(x), row(0, key), row(4, key))

    batch = both("completion_ids")
    if is_stale:
        batch |= {"old": both("old_per_token_logps"), "reference": both("ref_per_token_logps")}
    flags = {"model": base, "layers": None, "objective": "grpo", "beta": beta, "temperature": 0.8}
    objective = tiny_job(**flags).objective
    found, gradients = jax.jit(jax.value_and_grad(lambda x: objective.loss(x, batch).loss.value))(
        jshard.models.load(base)
    )
    assert found == pytest.approx(expected.item(), abs=1e-5)
    jshard.models.export(gradients, "gradients", dtype="float32")
    ours = load_file("gradients/model.safetensors")
    for name, weight in trainer.model.named_parameters():
        assert weight.grad.abs().max() > 1e-3
        np.testing.assert_allclose(ours[name], weight.grad, atol=1e-5, rtol=1e-4)


def test_eval_on_text_and_on_chats(base):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    text = "Some words, naïve or not, to be read in rows. " * 9
    tokens = transformers.AutoTokenizer.from_pretrained(base)(text)["input_ids"]
    in_rows = np.reshape(tokens[: len(tokens) // 64 * 64], (-1, 64))
    chats = [{"messages": x["prompt"] + x["chosen"]} for x in PAIRS]
    for file, (ids, mask) in {
        write("a.txt", text): (in_rows, in_rows >= 0),
        write("a.jsonl", json_lines(chats)): alone(base, PAIRS, "chosen"),
    }.items():
        flags = "--seq 64 --batch 4 --mesh data=4,model=2 --json"
        found = json.loads(run(f"jshard eval --model {base} --data {file} {flags}"))
        ids = torch.tensor(ids).long()
        output = model(ids, labels=torch.where(torch.tensor(mask), ids, -100))
        is_right = (output.logits[:, :-1].argmax(-1) == ids[:, 1:]).numpy()[mask[:, 1:]]
        assert found["loss"] == pytest.approx(output.loss.item(), abs=1e-4)
        assert (found["targets"], found["accuracy"]) == pytest.approx(
            (len(is_right), is_right.mean())
        )
