# The entry: `buildkite-agent pipeline upload ci/buildkite/pipeline.yml`. See docs/testing.md.
agents:
  queue: cpu

steps:
  - label: Add the CPU lane
    key: add-cpu
    command: buildkite-agent pipeline upload ci/buildkite/cpu.yml
    timeout_in_minutes: 5

  - label: Add the CUDA lanes
    depends_on: add-cpu
    command:
      - CARD=H100 QUEUE=h100 buildkite-agent pipeline upload ci/buildkite/cuda.yml
      - CARD=H800 QUEUE=h800 buildkite-agent pipeline upload ci/buildkite/cuda.yml
      - CARD=B200 QUEUE=b200 buildkite-agent pipeline upload ci/buildkite/cuda.yml
    timeout_in_minutes: 5

  - label: Add the Ascend lane
    depends_on: add-cpu
    command: buildkite-agent pipeline upload ci/buildkite/npu.yml
    timeout_in_minutes: 5
