"""What the training scripts share."""

import hashlib
import json
import sys
from pathlib import Path

import hetu


def add_example_path(name):
    """Makes the modules in `examples/NAME` of the imported Hetu importable. Returns that path."""
    path = Path(hetu.__file__).parents[2] / "examples" / name
    sys.path.insert(0, str(path))
    return path


def run_steps(executor, feed, step_count):
    """Returns the executor's first output, the loss, for each step."""
    return [executor.run(feed_dict=feed)[0].asnumpy().item() for _ in range(step_count)]


def hash_parameters(executor, nodes):
    executor.config.comp_stream.sync()
    digest = hashlib.sha256()
    for node in nodes:
        digest.update(executor.config.placeholder_to_arr_map[node].asnumpy())
    return digest.hexdigest()


def report_result(name, **values):
    """Writes `values` to NAME.json in the working directory, and prints them for the log."""
    Path(f"{name}.json").write_text(json.dumps(values))
    print(name, values)
