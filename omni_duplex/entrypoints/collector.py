"""Keeps Python's garbage collector, which stops every session while it runs, short and rare."""

import gc

# At the session limit a full collection takes about 0.1 s. Sessions leave no cycles behind, so
# it can wait until the process has gained 750,000 objects, instead of the usual 70,000.
_THRESHOLDS = 5000, 2, 50


def settle_collector() -> None:
    """Call it once the model is loaded. What exists by then is never walked again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
