"""The toy recipe's config, for a process that has the faults which the variable FAULTS lists as JSON.

A test that sent its signals from outside would race with the run. These come at a fixed point on any machine.
"""

import json
import logging
import os
import re
import signal
import threading

from tests import toy


def signal_at_message(number, pattern):
    class Trigger(logging.Handler):
        def emit(self, record):
            if re.search(pattern, record.getMessage()):
                os.kill(os.getpid(), number)

    logging.getLogger("jtrain").addHandler(Trigger())


def signal_in_endless_scan(number):
    def scan(self):
        signal.raise_signal(number)
        threading.Event().wait()

    toy.Toy.training_data = scan


def fail_in(method):
    def fail(*arguments):
        raise OSError(f"this host's {method} is broken")

    setattr(toy.Toy, method, fail)


def leave_unlisted(name):
    """As on a network file system, whose listings may be stale."""
    listdir = os.listdir
    os.listdir = lambda *folder: [entry for entry in listdir(*folder) if entry != name]


def get_config():
    for name, *arguments in json.loads(os.environ.pop("FAULTS", "[]")):
        globals()[name](*arguments)
    return toy.get_config()
