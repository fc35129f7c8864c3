agents:
  queue: cpu

steps:
  - label: Lint
    key: lint
    command: make lint
    timeout_in_minutes: 10

  - label: CPU, pull request
    key: cpu-pull-request
    depends_on: lint
    command: make test-cpu test-ascend
    timeout_in_minutes: 20
    artifact_paths: reports/**/*

  - label: CPU, merge
    depends_on: cpu-pull-request
    if: build.branch == pipeline.default_branch || build.pull_request.labels includes "merge-test"
    command: make test-cpu test-ascend LEVEL=advanced_model
    timeout_in_minutes: 30
    artifact_paths: reports/**/*

  - label: CPU, nightly
    depends_on: cpu-pull-request
    if: build.env("NIGHTLY") == "1"
    command: make test-nightly test-frameworks test-ray
    env:
      BENCHMARK_DIR: reports/benchmarks
    timeout_in_minutes: 180
    artifact_paths: reports/**/*

  - label: CPU, lowest versions
    depends_on: cpu-pull-request
    if: build.env("NIGHTLY") == "1"
    command: make test-floors
    timeout_in_minutes: 45
    artifact_paths: reports/**/*
