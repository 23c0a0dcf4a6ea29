"""The CLI entry point. Converts expected exceptions to a one-line message and an exit status."""

import sys
import threading
from importlib.metadata import version

from h3dnet.cli.commands import COMMANDS, format_help
from h3dnet.cli.process import tune_process
from h3dnet.errors import H3DNetError, build_unknown_name_error


def main() -> None:
    tune_process()
    arguments = [argument for argument in sys.argv[1:] if argument != "--traceback"]
    handled_errors = () if "--traceback" in sys.argv else (H3DNetError, OSError, MemoryError)
    if handled_errors:  # TensorBoard's writer thread would print a traceback for an error that is also raised here.
        threading.excepthook = lambda _: None
    if not arguments or {"-h", "--help"}.intersection(arguments):
        print(format_help([name for name in arguments[:1] if name in COMMANDS] or list(COMMANDS)))
        return
    if "--version" in arguments:
        print(f"h3dnet {version('h3dnet')}")
        return
    try:
        if arguments[0] not in COMMANDS:
            raise build_unknown_name_error("command", arguments[0], COMMANDS)
        from h3dnet.cli.launch import launch_command

        launch_command(arguments[0], arguments[1:])
    except handled_errors as error:
        sys.exit(" ".join(["Error:", str(error) or "out of memory.", *getattr(error, "__notes__", ())]))
    except KeyboardInterrupt:
        print("Interrupted: run the same command to resume.", file=sys.stderr)
        sys.exit(130)
