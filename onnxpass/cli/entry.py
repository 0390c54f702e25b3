"""Finding the command, and turning errors and warnings into lines and exit statuses."""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import signal
import sys
import warnings
from collections.abc import Collection, Sequence
from typing import NoReturn

from onnxpass import memory
from onnxpass._version import __version__
from onnxpass.cli import commands
from onnxpass.cli.parser import Parser
from onnxpass.errors import OnnxpassError, UsageError, did_you_mean, printable
from onnxpass.io import files
from onnxpass.runtime import worker

COMMANDS = frozenset(module.name for module in pkgutil.iter_modules(commands.__path__))
"""Each is a module with `configure` and `execute`. Any other command is the name of a pass."""

_HELP = """\
usage: onnxpass COMMAND [options]

Edit, optimize, verify and measure ONNX models.

make a model smaller or faster:
  optimize        Simplify and verify it; with --target, for one runtime
  quantize        Quantize it to int8 or fewer bits, within an error budget
  convert-floats  Convert it to float16, or back

make it run elsewhere:
  convert-opset   Raise or lower its opset
  legalize        Rewrite the ops that a runtime or NPU compiler refuses
  convert         Import a Keras model

edit it:
  set-shape       Fix or change the shapes of inputs
  unfreeze        Make static axes dynamic
  rename          Rename inputs, outputs, tensors and dims
  prune-outputs   Drop outputs
  append          Add outputs that expressions compute
  cut             Extract a subgraph
  split           Split it in two at some tensors
  merge           Join models in series or side by side
  run             Run a pipeline of passes
  passes          List all passes; each is a command too

inspect it:
  info            Summarize it
  print           Show the graph as text
  view            Open it in Netron
  check           List all that is wrong with it, or that a target would refuse
  diff            Compare two models, by structure and by value
  bench           Measure and compare latency

options:
  --plugin FILE.py  Add the passes that a Python file defines
  --version         Show the version

`onnxpass COMMAND --help` shows a command's options.
Exit status: 0 done; 1 refused, failed verification or different; 2 wrong usage or a bad file."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    if argv is None:
        _own_the_process()
    with warnings.catch_warnings(), files.guarded():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
        except OnnxpassError as error:
            if os.environ.get("ONNXPASS_TRACEBACK"):
                raise
            _say("error", error)
            return 2 if isinstance(error, UsageError) else 1
        except MemoryError:
            _say("error", "out of memory")
            return 1
        except KeyboardInterrupt:
            _say("error", "interrupted")
            return 128 + signal.SIGINT
        except _Terminated:
            _say("error", "terminated")
            return 128 + signal.SIGTERM
        except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        except SystemExit as done:  # argparse has printed a command's help.
            return int(done.code or 0)


class _Terminated(BaseException):
    """SIGTERM, as an exception, so that temporary files are removed on the way out."""


def _terminate(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one must not cut the clean-up short.
    raise _Terminated


def _own_the_process() -> None:
    """Make the settings that only a program may make, and not a library."""
    memory.never_collect()
    # Otherwise numpy's idle threads spin for 0.1 s after its import and after each product.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "10")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, _terminate)
    worker.isolate_onnxruntime()


def _dispatch(words: list[str]) -> int:
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    early.add_argument("--plugin", action="append", default=[])
    try:
        common, words = early.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise UsageError(str(error)) from None
    if not words:
        raise UsageError("name a command. `onnxpass --help` lists them.")
    name, *rest = words
    if name in ("-h", "--help", "help"):
        print(_HELP)
        return 0
    if name == "--version":
        print(f"onnxpass {__version__}")
        return 0
    if common.plugin or name not in COMMANDS or name in ("run", "passes"):
        passes = _load_passes(common.plugin)
    if name in COMMANDS:
        command = importlib.import_module(f"onnxpass.cli.commands.{name}")
        parser = Parser(name, command.__doc__)
        command.configure(parser)
        return int(command.execute(parser.parse(rest)))
    if name.replace("-", "_") not in passes:
        known = [*sorted(COMMANDS), *(other.replace("_", "-") for other in passes)]
        raise UsageError(f"there is no command or pass {name!r}.{did_you_mean(name, known)}")
    from onnxpass.cli.pass_command import run_pass_command

    return run_pass_command(name.replace("-", "_"), rest)


def _load_passes(plugins: list[str]) -> Collection[str]:
    from onnxpass.pipeline.registry import imported_names, registry

    passes = registry()
    for path in dict.fromkeys(plugins):
        passes.add_file(files.input_file(path, "a plugin"))
    for name in (COMMANDS - {"merge"}) & imported_names(passes):
        raise UsageError(f"the pass {name!r} of {passes[name].__module__} has a command's name")
    return passes


def _say(kind: str, message: object) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr)
