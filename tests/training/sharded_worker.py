"""Runs several `align` commands in one launched process, since each launch takes seconds.

Usage: sharded_worker.py COMMANDS.json. Each command's result goes to results-RANK.json.
"""

import io
import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from align.cli import main

if __name__ == "__main__":
    results = {}
    for name, arguments in json.loads(Path(sys.argv[1]).read_text()).items():
        with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
            results[name] = main(arguments), output.getvalue()
    Path(f"results-{os.environ['RANK']}.json").write_text(json.dumps(results))
