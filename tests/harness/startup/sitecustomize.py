"""For the programs that tests start, which would spend a third of their imports on collecting garbage."""

import gc

gc.set_threshold(200_000)
