"""The `jshard` command: its subcommands, and how a user's mistake ends."""

import sys
import warnings

import typer

from jshard import ShardingError
from jshard.scripts.bench.command import bench_command
from jshard.scripts.check.command import check_command
from jshard.scripts.export import export_command
from jshard.scripts.flags import with_flags
from jshard.scripts.generate import generate_command
from jshard.scripts.inspect import inspect_command
from jshard.scripts.measure import measure_command
from jshard.scripts.plan import plan_command
from jshard.scripts.train import train_command
from jshard.utils.text import printable

app = typer.Typer(
    help="Shard Llama and GPT models over a mesh of GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("check")(with_flags(check_command))
app.command("train")(with_flags(train_command))
app.command("plan")(with_flags(plan_command))
app.command("inspect")(with_flags(inspect_command))
app.command("generate")(with_flags(generate_command))
app.command("export")(with_flags(export_command))
app.command("bench")(with_flags(bench_command))
app.command("measure")(with_flags(measure_command))


def _tell(kind: str, message: object) -> None:
    print(f"{kind}:", "\n".join(map(printable, str(message).split("\n"))), file=sys.stderr)


def main() -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
        try:
            app(prog_name="jshard")
        except ShardingError as error:
            _tell("error", error)
            sys.exit(2)


if __name__ == "__main__":
    main()
