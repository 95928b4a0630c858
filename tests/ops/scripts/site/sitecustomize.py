"""Lets Hetu's later trees be imported in this environment. Changes nothing in Hetu.

Python imports this module at startup, since the tests put its directory on PYTHONPATH.
"""

import collections
import collections.abc
import importlib.util
import sys
import types

import numpy as np

#: Modules that `import hetu` or heturun imports but that no test uses, with the imported names.
UNUSED_IMPORTS = {
    "audioop": ["bias"],
    "boto3": [],
    "botocore": [],
    "botocore.exceptions": ["ClientError"],
    "paramiko": [],
    "pynvml": [],
    "requests": [],
    "turtle": ["forward"],
    "yaml": [],
}


def restore_removed_names():
    collections.Iterable = collections.abc.Iterable
    for name, value in {"int": int, "float": float, "bool": bool, "long": int}.items():
        vars(np).setdefault(name, value)


def add_missing_modules():
    missing = [name for name in UNUSED_IMPORTS if not importlib.util.find_spec(name.split(".")[0])]
    missing += [] if importlib.util.find_spec("tkinter") else ["turtle"]
    for name in missing:
        sys.modules[name] = module = types.ModuleType(name)
        module.__spec__ = importlib.util.spec_from_loader(name, None)
        vars(module).update(dict.fromkeys(UNUSED_IMPORTS[name]))


restore_removed_names()
add_missing_modules()
