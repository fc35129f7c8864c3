"""Where a session's positions lie in its pages: a pinned start, and then a ring of the newest.

Keys are rotated once, by their own position, and never move. Pinned ones must seem to stand just
before the ring's oldest, so for them the query is turned back to the window's last position.
"""

from collections.abc import Sequence

import numpy as np

from omni_duplex.engine.cache.kv_cache import BatchMetadata, BatchShape, Ints, PagePool

_MAX_PINNED = 512  # NVIDIA's limit


class Window:
    def __init__(self, pool: PagePool, pages: Ints, prefilled: int) -> None:
        """The first `prefilled` positions are in `pages` in plain order."""
        self.pages = pages
        # The ring begins with a page. If the prompt reaches into it, plain order must hold there.
        self.pinned = min(prefilled, _MAX_PINNED - _MAX_PINNED % pool.page_size)
        self.ring_pages = np.roll(pages, -pool.pages_for(self.pinned))


def window_metadata(
    pool: PagePool,
    size: int,
    windows: Sequence[Window],
    positions: Sequence[int],
    rows: int,
    *,
    is_paired: bool,
) -> BatchMetadata:
    """For one new token in each window. Paired, a window is two rows: pinned keys, and the ring.

    Slots and positions are by window either way.
    """
    count, per_window, page_size = len(windows), 1 + is_paired, pool.page_size
    padded, real = per_window * rows, per_window * count
    shape = BatchShape(padded, padded, 1, pool.pages_for(size) + is_paired)
    metadata = BatchMetadata.empty(shape, causal=False)
    if not count:
        return metadata
    metadata.query_starts[:] = np.arange(padded + 1).clip(max=real)
    metadata.positions[:count] = positions
    pinned, now = np.array([each.pinned for each in windows]), metadata.positions[:count]
    rings = slice(per_window - 1, real, per_window)
    metadata.page_table[rings] = [each.ring_pages for each in windows]
    metadata.kv_lengths[rings] = (now + 1).clip(max=size) - pinned
    if is_paired:
        metadata.page_table[:real:2] = [each.pages for each in windows]
        metadata.kv_lengths[:real:2] = pinned
    page, offset = np.divmod((now - pinned) % (size - pinned), page_size)
    metadata.slots[:count] = metadata.page_table[rings][np.arange(count), page] * page_size + offset
    return metadata
