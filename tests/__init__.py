"""What every process of the tests needs before it imports anything else."""

import os
import sys

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers and their ranks fill the cores already

# Without stored bytecode, each of the many processes that the tests start would compile the project again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
