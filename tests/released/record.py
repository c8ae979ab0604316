"""How the files beside this one were made. It needs the code of commit 2a6b28d:

    PYTHONPATH=CHECKOUT_OF_2a6b28d python tests/released/record.py

They are that release's own output, but for one edit: the absolute paths in them are made relative.
Never record them again with later code. Give a later release files of its own.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import tokenizers

import jshard
import jshard.models

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
sys.path.insert(0, str(Path(__file__).parents[2]))

from jshard.scripts import train  # noqa: E402
from jshard.scripts.data.cache import Cache  # noqa: E402
from tests.released import cases, surface  # noqa: E402

SENTENCE = "a mesh splits each weight and every device holds one shard of it"
WORDS = SENTENCE.split()


def write_inputs():
    names = ["<unk>", "<s>", "</s>", *WORDS]
    vocabulary = {name: i for i, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(names[:3])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    Path("tokenizer.json").write_text(tokenizer.to_str())
    sizes = {"width": 4, "heads": 2, "kv_heads": 2, "head_dim": 2, "mlp_width": 8, "context": 32}
    model = jshard.models.create("llama-tiny", layers=1, tied=True, **sizes)
    jshard.models.export(model, "base", tokenizer="tokenizer.json")
    Path("tokenizer.json").unlink()
    texts = [" ".join(WORDS[(i + i * j + j) % len(WORDS)] for j in range(4 + i)) for i in range(14)]
    Path("text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def relative_flags(*flags, absolute=train.flags_as_table):
    return json.loads(json.dumps(absolute(*flags)).replace(f"{Path.cwd()}/", ""))


def write_runs():
    with (
        mock.patch.object(train, "flags_as_table", relative_flags),
        mock.patch.object(Cache, "part", autospec=True, side_effect=Cache.part) as part,
    ):
        for name, flags in cases.RUNS.items():
            surface.run(f"jshard train {flags} --steps {cases.SAVED_STEP} --out {name}")
    shutil.rmtree("lora_tokens")
    # An entry's name depends on where its text lies, so the test works it out again.
    for path in list(Path("tokens").iterdir()):
        path.unlink() if path.suffix == ".lock" else path.rename(path.with_stem("entry"))
    for path in Path().glob("*_run/**/commit_success.txt"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    return part.call_args_list[0].args[2]


def write_plans():
    solved = jshard.solve(cases.mlp_loss, cases.mlp(), cases.mlp_batch(), cases.mlp_mesh())
    plans = {"plan.json": cases.mlp_plan(), "solved_plan.json": solved}
    for name, plan in plans.items():
        Path(name).write_text(plan.to_json())
    layout = "--mesh data=4,model=2 --zero 2 --microbatches 2 --remat full --batch 16 --seq 8"
    changes = "--set **/up/kernel=None,None --no-zero embed/embedding"
    surface.run(f"jshard plan --model base {layout} {changes} --save rules.toml")
    return {name: cases.mlp_losses(plan) for name, plan in plans.items()}


def main():
    write_inputs()
    expected = {"tokenized_with": write_runs(), **write_plans()}
    shutil.rmtree(cases.FILES, ignore_errors=True)
    shutil.copytree(".", cases.FILES)

    facts = {
        "python": {*surface.python_facts()},
        "results": {*surface.result_facts()},
        "flags": {*surface.flag_facts()},
    }
    commands = cases.JSON_COMMANDS | cases.SLOW_JSON_COMMANDS | cases.CUDA_JSON_COMMANDS
    facts |= {name: cases.command_facts(name, arguments) for name, arguments in commands.items()}
    expected["rules.toml"] = json.loads(
        surface.run("jshard plan --model base --rules rules.toml --json")
    )
    for name in cases.RUNS:
        summary, rows = cases.resume(name)
        facts[name], expected[name] = cases.training_facts(summary, rows), rows
    listed = {name: sorted(found) for name, found in facts.items()}
    (cases.HERE / "surface.json").write_text(json.dumps(listed, indent=0) + "\n")
    (cases.HERE / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        main()
