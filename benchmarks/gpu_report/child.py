"""The process of one stage: `python -m benchmarks.gpu_report.child STAGE FUNCTION OUT MODEL SIZE`."""

import faulthandler
import importlib
import logging
import signal
import sys
from pathlib import Path

from benchmarks.gpu_report.run import Results, Run


def main() -> None:
    stage, function, out, model, size = sys.argv[1:]
    faulthandler.enable()
    # When its time is up, the log shows where the stage was.
    faulthandler.register(signal.SIGTERM, chain=True)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("intarsia").setLevel(logging.INFO)

    run = Run(Path(out), Path(model), is_small=size == "small")
    module_name, _, function_name = function.partition(":")
    module = importlib.import_module(module_name, __package__)
    getattr(module, function_name)(run, Results(run.results_path(stage)))


if __name__ == "__main__":
    main()
