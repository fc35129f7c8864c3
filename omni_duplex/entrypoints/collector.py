"""Keeps Python's garbage collector, which stops every session while it runs, short and rare."""

import gc

# At the session limit a full collection takes about 0.1 s. Sessions leave no cycles behind, so
# it can wait for 900 young ones. Those are counted in objects gained, and long calls replace theirs
# without gaining any: at a higher first threshold, so many pile up that each takes as long.
_THRESHOLDS = 1500, 1, 300


def settle_collector() -> None:
    """Call it once the model is loaded. What exists by then is never walked again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
