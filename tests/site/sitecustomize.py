"""For the programs that tests start: collecting garbage takes a sixth of their imports' time."""

import gc

gc.set_threshold(100_000)
