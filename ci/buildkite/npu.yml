agents:
  queue: ascend-a3
  resource_class: npu-2 # one A3 card is two devices

steps:
  - label: A3, pull request
    key: A3-pull-request
    depends_on: lint
    command: >-
      ci/buildkite/in-image npu python -m pytest -m 'core_model and A3 and cards_1'
      --run-level=core_model --hardware-lane=A3 --junitxml=reports/junit.xml
    timeout_in_minutes: 30
    artifact_paths: reports/**/*

  - label: A3, merge
    depends_on: A3-pull-request
    if: build.branch == pipeline.default_branch || build.pull_request.labels includes "merge-test"
    command: >-
      ci/buildkite/in-image npu python -m pytest -m 'advanced_model and A3 and cards_1'
      --run-level=advanced_model --hardware-lane=A3 --junitxml=reports/junit.xml
    timeout_in_minutes: 45
    artifact_paths: reports/**/*

  - label: A3, nightly
    depends_on: A3-pull-request
    if: build.env("NIGHTLY") == "1"
    command: >-
      ci/buildkite/in-image npu python -m pytest -m 'full_model and A3 and cards_1'
      --run-level=full_model --hardware-lane=A3 --junitxml=reports/junit.xml
    env:
      BENCHMARK_DIR: reports/benchmarks
    timeout_in_minutes: 180
    artifact_paths: reports/**/*
