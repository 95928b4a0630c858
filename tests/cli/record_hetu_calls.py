"""Rewrites hetu_calls.txt from Hetu's history: `python record_hetu_calls.py REPOSITORY`."""

import ast
import collections
import functools
import re
import subprocess
import sys
import warnings
from pathlib import Path

LAST_COMMIT = "a1cb1bc"
VERSION_COMMITS = ["149095d", "24f7ef2", "d70ca1c", "a487721", "a90db0f", "1130029"]
HANDLES = {"_LIB": "array", "lib_nccl": "nccl", "lib_mpi": "mpi", "lib_mpi_nccl": "mpi_nccl"}
CTYPES_KINDS = {
    "c_bool": "i",
    "c_int": "i",
    "c_int64": "l",
    "c_size_t": "l",
    "c_ulonglong": "l",
    "c_float": "f",
    "c_double": "d",
    "byref": "p",
}
HEADER = """\
# The native calls of python/hetu on Hetu's first-parent line. record_hetu_calls.py generates it.
#
# commit HASH ABI_VERSION HOST_HASH
# call FIRST_COMMIT LAST_COMMIT LIBRARY SYMBOL (ARGUMENTS) [optional|unused]
#
# An argument is an int (i), a 64-bit integer (l), a float (f), a double (d), a pointer (p), or an
# expression that does not show its type (?). Python tests whether an optional symbol exists,
# and only dead code calls an unused one.
"""


def run_git(*arguments):
    return subprocess.check_output(["git", "-C", sys.argv[1], *arguments], text=True)


def classify_argument(node):
    match node:
        case ast.IfExp(body=body, orelse=orelse):
            return classify_argument(body).replace("?", classify_argument(orelse))
        case ast.Constant(value=None) | ast.Attribute(attr="handle"):
            return "p"
        case ast.Constant(value=int()):
            return "i"
        case ast.Call(func=function):
            return CTYPES_KINDS.get(ast.unparse(function).removeprefix("ctypes."), "?")
    return "?"


def find_symbols(node):
    """Returns the library and the symbol that `node` names as a list, which may be empty."""
    match node:
        case ast.Attribute(value=ast.Name(id=handle), attr=symbol) if handle in HANDLES:
            return [(HANDLES[handle], symbol)]
    return []


def list_used_wrappers(nodes):
    """Returns the functions of `cpu_links` that a module uses."""
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    names = {
        alias.name for node in imports if "cpu_links" in (node.module or "") for alias in node.names
    }
    packages = {
        alias.asname for node in imports for alias in node.names if alias.name == "cpu_links"
    }
    attributes = (node for node in nodes if isinstance(node, ast.Attribute))
    return names | {node.attr for node in attributes if getattr(node.value, "id", "") in packages}


def list_calls(statement):
    nodes, aliases = list(ast.walk(statement)), collections.defaultdict(list)
    for node in nodes:
        if isinstance(node, ast.Assign):
            aliases[ast.unparse(node.targets[0])] += find_symbols(node.value)
    return {
        (library, symbol, "".join(map(classify_argument, node.args)))
        for node in nodes
        if isinstance(node, ast.Call)
        for library, symbol in find_symbols(node.func) + aliases[ast.unparse(node.func)]
    }


class Module:
    def __init__(self, blob):
        self.source = run_git("cat-file", "blob", blob)
        try:
            tree = ast.parse(self.source)
        except SyntaxError:
            assert not re.search(rf"\b({'|'.join(HANDLES)})\.", self.source)
            tree = ast.parse("")
        self.probed_symbols = set(re.findall(r"DNNL_LIB\['(\w+)", ast.unparse(tree)))
        self.used_wrappers = list_used_wrappers(list(ast.walk(tree)))
        #: Each call, with the name of the top-level definition that contains it.
        self.calls = [
            (getattr(node, "name", None), *call) for node in tree.body for call in list_calls(node)
        ]


read_module = functools.cache(Module)


def read_commit(commit):
    """Returns the calls of a commit, and the name of its host hash."""
    entries = map(str.split, run_git("ls-tree", "-r", commit, "python/hetu").splitlines())
    modules = {path: read_module(blob) for _, _, blob, path in entries if path.endswith(".py")}
    rows = set()
    for path, module in modules.items():
        for caller, library, symbol, kinds in module.calls:
            users = [module]
            if "/cpu_links/" in path:
                users = [user for user in modules.values() if caller in user.used_wrappers]
            is_optional = all(symbol in user.probed_symbols for user in users)
            flag = " optional" * is_optional if users else " unused"
            rows.add(f"{library} {symbol} ({kinds}){flag}")
    is_modular = "1000003" in modules["python/hetu/communicator/mpi_nccl_comm.py"].source
    return rows, "modular" if is_modular else "full"


def main():
    warnings.simplefilter("ignore")
    log = run_git("log", "--first-parent", "--reverse", "--format=%H", LAST_COMMIT)
    commits = [commit[:7] for commit in log.split()]
    lines, version, ranges = [], 0, collections.defaultdict(list)
    for index, commit in enumerate(commits):
        rows, host_hash = read_commit(commit)
        version += commit in VERSION_COMMITS
        lines.append(f"commit {commit} {version} {host_hash}\n")
        for row in rows:
            if ranges[row] and ranges[row][-1][1] == commits[index - 1]:
                ranges[row][-1][1] = commit
            else:
                ranges[row].append([commit, commit])
    for row in sorted(ranges):
        lines += [f"call {first} {last} {row}\n" for first, last in ranges[row]]
    Path(__file__).with_name("hetu_calls.txt").write_text(HEADER + "".join(lines))


if __name__ == "__main__":
    main()
