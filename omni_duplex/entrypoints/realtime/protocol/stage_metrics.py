"""A response's text, counted and timed under the names of vllm-omni's stage 0."""

from dataclasses import dataclass

from omni_duplex.core.outputs import Ended, Ending


@dataclass
class TextTimes:
    # None where the model takes its own turns: it announces a response along with its first text,
    # so the wait for that text is the latency of the unit that held it.
    asked_s: float | None
    _first_wait_s: float | None = None
    _first_s: float | None = None
    _span_s: float = 0  # from the first text to the last

    def add_text(self, now_s: float) -> None:
        if self._first_s is None:
            self._first_s = now_s
            self._first_wait_s = None if self.asked_s is None else now_s - self.asked_s
        self._span_s = now_s - self._first_s

    def add_unit(self, latency_s: float) -> None:
        if self._first_s is not None and self._first_wait_s is None:
            self._first_wait_s = latency_s

    def report(self, outcome: Ended) -> dict[str, object]:
        """What was not measured is left out."""
        stage: dict[str, object] = {"final_output_type": "text"}
        if outcome.ending in (Ending.COMPLETED, Ending.MAX_OUTPUT_TOKENS) or outcome.output_tokens:
            stage["num_tokens_in"] = outcome.input_tokens
            stage["num_tokens_out"] = outcome.output_tokens
        if self._first_wait_s is not None:
            stage["vllm_ttft_ms"] = self._first_wait_s * 1000
        if self._span_s and outcome.output_tokens > 1:
            stage["vllm_tpot_ms"] = self._span_s * 1000 / (outcome.output_tokens - 1)
        return stage
