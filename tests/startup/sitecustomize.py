"""`make test` puts this folder on the path, so every Python that a test starts runs this first.

Importing torch makes a million objects. Walking through them for garbage, then and again at the exit, is a
third of the time of a process that trains one tiny model.
"""

import atexit
import gc

gc.set_threshold(700, 10, 1000)  # only the last is not the usual one
atexit.register(gc.freeze)
