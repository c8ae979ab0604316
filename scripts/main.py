"""The `jshard` command: its subcommands, and how a user's mistake ends."""

import sys
import warnings
from collections.abc import Callable

import typer

from jshard import ShardingError
from jshard.models.finetuning.devices import simulate_by_default
from jshard.models.finetuning.parsing import NoEmptyPaths, with_flags
from jshard.scripts.bench.command import bench_command
from jshard.scripts.check.command import check_command
from jshard.scripts.commands.evaluate import eval_command
from jshard.scripts.commands.export import export_command
from jshard.scripts.commands.generate import generate_command
from jshard.scripts.commands.inspect import inspect_command
from jshard.scripts.commands.measure import measure_command
from jshard.scripts.commands.plan import plan_command
from jshard.scripts.commands.train import train_command
from jshard.utils.text import printable

app = typer.Typer(
    help="Shard Llama and GPT models over a mesh of GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS: dict[str, Callable[..., None]] = {
    "check": check_command,
    "train": train_command,
    "eval": eval_command,
    "plan": plan_command,
    "inspect": inspect_command,
    "generate": generate_command,
    "export": export_command,
    "bench": bench_command,
    "measure": measure_command,
}
for _name, _command in COMMANDS.items():
    app.command(_name, cls=NoEmptyPaths)(with_flags(_command))


def _tell(kind: str, message: object) -> None:
    print(f"{kind}:", "\n".join(map(printable, str(message).split("\n"))), file=sys.stderr)


def main() -> None:
    simulate_by_default()
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
        try:
            app(prog_name="jshard")
        except ShardingError as error:
            _tell("error", error)
            sys.exit(2)


if __name__ == "__main__":
    main()
