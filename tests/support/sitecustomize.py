"""For the processes that tests start, which would spend a quarter of their lives collecting garbage in imports."""

import gc

gc.set_threshold(200_000)
