"""Imports the modules that it is given. Then for each line of input it forks a kernel and prints its pid."""

import importlib
import json
import os
import signal
import sys

from ipykernel.kernelapp import IPKernelApp

for name in sys.argv[1:]:
    importlib.import_module(name)

signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # A kernel that has ended leaves no zombie.
for line in iter(sys.stdin.readline, ""):
    if pid := os.fork():
        print(pid, flush=True)
        continue
    folder, variables = json.loads(line)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    os.chdir(folder)
    os.environ.update(variables)
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    IPKernelApp.launch_instance(["-f", "kernel.json", f"--IPKernelApp.parent_handle={os.getppid()}"])
    break
