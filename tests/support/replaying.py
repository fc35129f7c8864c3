"""A CPU platform with graphs, to test padding, buckets and static inputs without a card."""

from dataclasses import replace

import torch

from omni_duplex.platforms.cpu import CpuPlatform
from omni_duplex.platforms.operands import HostLengths


class _Replay:
    def __init__(self, run):
        self._run = run

    def replay(self, lengths):
        return self._run()


class ReplayingCpu(CpuPlatform):
    graphs_read_lengths = True
    queues_work = True  # so that gaps are filled

    def __init__(self, dtype="auto", graphs=None):
        super().__init__(dtype)
        self.uses_graphs = True

    def capture(self, run):
        return _Replay(run)

    def paged_attention(self, queries, cache, plan):
        """As on a card: lengths come from the tensors, and padding gets the worst garbage."""
        host = HostLengths(plan.query_starts.diff().tolist(), plan.kv_lengths.tolist())
        output = super().paged_attention(queries, cache, replace(plan, host=host))
        output[sum(host.queries) :] = torch.nan
        return output
