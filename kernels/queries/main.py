"""Answers one question: `python3 -I launch.py queries.main NAME ARGUMENTS MEMORY`.

The arguments and the answer are JSON objects. On a refusal, stdout has its code and its message instead.
"""

import errno
import json
import resource
import sys
from importlib import import_module

from ..files.names import unescape
from . import Refusal

_MODULES = {
    "glob": "searches",
    "find_names": "searches",
    "find_anywhere": "searches",
    "document_text": "documents",
    "compare": "comparison",
    "list_skills": "skills",
    "read_skill": "skills",
    "listening_ports": "ports",
}


def main() -> None:
    name, arguments, memory = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    arguments |= {key: unescape(arguments[key]) for key in ("path", "other") if key in arguments}
    try:
        answer = getattr(import_module(f".{_MODULES[name]}", __package__), name)(**arguments)
        sys.stdout.write(json.dumps(answer))
        return
    except Refusal as refusal:
        print(refusal.code, refusal)
    except OSError as error:
        print(errno.errorcode.get(error.errno or 0, "EIO"), error.strerror)
    except MemoryError:
        print("ENOMEM The session has too little free memory for this")
    sys.exit(1)
