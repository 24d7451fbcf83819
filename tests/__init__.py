"""What every process of the tests needs before it imports anything else."""

import contextlib
import os
import sys

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers and their ranks fill the cores already

# Without stored bytecode, each of the many processes that the tests start would compile the project again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Ranks outnumber the cores. Under this policy, which children inherit, a thread that wakes lets the running one finish
# its turn. Otherwise gloo's threads spin on the locks of those that they have displaced.
if hasattr(os, "SCHED_BATCH"):
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
