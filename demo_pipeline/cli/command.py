"""The `demo-pipeline` command. It imports only the subcommand that is asked for."""

import importlib
import sys
from collections.abc import Sequence

from demo_pipeline.cli.flags import TASKS, Parser
from demo_pipeline.cli.main import main as run_task

PROGRAM = "demo-pipeline"
# Each name but those in TASKS is a module of this package with a `main(argv)`.
TOPICS = {
    "generate": TASKS | {"batch": "Make an image for each row of a file, on one GPU or many."},
    "measure": {
        "compare": "Compare two folders of generated images.",
        "profile_layers": "Time each layer of one component.",
        "tune": "Find the fastest --fast settings that keep your images' quality.",
        "benchmark": "Time full-size architectures on this GPU.",
    },
    "maintain": {
        "cache": "List, explain or prune the cached graphs and engines.",
        "doctor": "Report the GPU, driver and runtime, and what to install.",
        "train_builtin": "Train the builtin model again.",
    },
}
COMMANDS = [name for commands in TOPICS.values() for name in commands]


def main(argv: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print(overview())
        return
    if name not in COMMANDS:
        Parser(prog=PROGRAM).error(f"there is no command {name!r}; choose from {', '.join(COMMANDS)}")
    sys.argv[0] = f"{PROGRAM} {name}"  # what argparse calls the program in its help and errors
    if name in TASKS:
        run_task(name, rest)
    else:
        importlib.import_module(f"{__package__}.{name}").main(rest)


def overview() -> str:
    sections = [
        "\n".join([f"{topic}:", *(f"  {name:16}{summary}" for name, summary in commands.items())])
        for topic, commands in TOPICS.items()
    ]
    return "\n\n".join([f"usage: {PROGRAM} COMMAND [options]", *sections, f"{PROGRAM} COMMAND --help lists its flags."])
