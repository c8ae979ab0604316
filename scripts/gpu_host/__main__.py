"""The command's flags."""

import argparse
import signal
import sys
from pathlib import Path

from . import ROOT, UsageError, running, wheels
from .parts import PARTS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m scripts.gpu_host")
    commands = parser.add_subparsers(dest="command", required=True)

    pack = commands.add_parser("pack", help="Download the wheels that an offline GPU host lacks.")
    pack.add_argument("packages", type=Path, help="The host's `pip list --format=freeze`.")
    pack.add_argument("--python", default="3.12", help="The host's Python. Default: 3.12.")
    pack.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])

    run = commands.add_parser("run", help="Run the parts that are not yet done.")
    run.add_argument("parts", nargs="*", help=f"Default: all, in this order: {' '.join(PARTS)}.")
    run.add_argument("--out", type=Path, help="Default: gpu-results, or gpu-results/rehearsal.")
    run.add_argument("--minutes", type=float, help="Have ended within this time.")
    run.add_argument("--data", type=Path, help="UTF-8 text. Default: what comes with Python.")
    run.add_argument("--again", action="store_true", help="Repeat parts that are done.")
    run.add_argument("--rehearse", action="store_true", help="Run at a tiny size, on the CPU.")

    for command in (pack, run):
        command.add_argument("--wheels", type=Path, help="Their folder. Default: gpu-wheels.")
    return parser


def main(arguments: list[str]) -> int:
    flags = _parser().parse_args(arguments)
    folder = (flags.wheels or ROOT / "gpu-wheels").resolve()
    try:
        if flags.command == "pack":
            print(wheels.pack(flags.packages, flags.python, flags.machine, folder))
            return 0
        if unknown := [name for name in flags.parts if name not in PARTS]:
            raise UsageError(f"{unknown[0]!r} is not one of the parts {', '.join(PARTS)}.")
        if flags.minutes is not None and not flags.minutes > 0:
            raise UsageError("--minutes must be a positive number.")
        for path in (flags.data, flags.wheels):
            if path and not path.exists():
                raise UsageError(f"{path} does not exist.")
        default = ROOT / "gpu-results" / ("rehearsal" if flags.rehearse else "")
        host = running.find_host(
            (flags.out or default).resolve(), flags.data and flags.data.resolve(), flags.rehearse
        )
        parts = {name: PARTS[name] for name in flags.parts or PARTS}
        return running.run(parts, host, folder, minutes=flags.minutes, again=flags.again)
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    for _signal in (signal.SIGTERM, signal.SIGHUP):  # An exception ends the running part too.
        signal.signal(_signal, lambda number, _: sys.exit(128 + number))
    sys.exit(main(sys.argv[1:]))
