"""Runs inside the kernel: finds the functions that nbmem's hooks call, and breaks them."""

import gc
import inspect
import sys
import threading

seen = {}  # code objects, by a name to show
_files_of_hooks = set()
_spoilt = {}
was_met = False


def _package(frame):
    return frame.f_globals.get("__name__", "").partition(".")[0] if frame else ""


def _note(frame, event, _):
    """A hook is what IPython or a new thread calls. Its own file has the code that contains faults."""
    code, caller = frame.f_code, frame.f_back
    if event != "call" or _package(frame) != "nbmem":
        return
    if _package(caller) in ("IPython", "threading"):
        _files_of_hooks.add(code.co_filename)
    elif caller.f_code.co_filename in _files_of_hooks - {code.co_filename} and not code.co_freevars:
        seen[f"{frame.f_globals['__name__']}:{code.co_firstlineno} {code.co_name}"] = code


def watch():
    threading.setprofile(_note)
    sys.setprofile(_note)


def stop_watching():
    threading.setprofile(None)
    sys.setprofile(None)


def _fail(*_, **__):
    __import__("faults").was_met = True  # This code runs with the globals of the function that it replaces.
    raise ArithmeticError("a fault")


def spoil(name):
    global was_met
    was_met = False
    for function in filter(inspect.isfunction, gc.get_referrers(seen[name])):
        _spoilt[function], function.__code__ = function.__code__, _fail.__code__


def mend():
    while _spoilt:
        function, code = _spoilt.popitem()
        function.__code__ = code
