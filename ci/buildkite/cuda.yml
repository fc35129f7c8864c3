# Uploaded once for each card, with CARD and QUEUE set.
agents:
  queue: ${QUEUE}

steps:
  - label: ${CARD}, pull request
    key: ${CARD}-pull-request
    depends_on: lint
    command: >-
      ci/buildkite/in-image cuda python -m pytest -m 'core_model and ${CARD} and cards_1'
      --run-level=core_model --hardware-lane=${CARD} --junitxml=reports/junit.xml
    timeout_in_minutes: 20
    artifact_paths: reports/**/*

  - label: ${CARD}, merge
    depends_on: ${CARD}-pull-request
    if: build.branch == pipeline.default_branch || build.pull_request.labels includes "merge-test"
    command: >-
      ci/buildkite/in-image cuda python -m pytest -m 'advanced_model and ${CARD} and cards_1'
      --run-level=advanced_model --hardware-lane=${CARD} --junitxml=reports/junit.xml
    timeout_in_minutes: 30
    artifact_paths: reports/**/*

  - label: ${CARD}, nightly
    depends_on: ${CARD}-pull-request
    if: build.env("NIGHTLY") == "1"
    command: >-
      ci/buildkite/in-image cuda python -m pytest -m 'full_model and ${CARD} and cards_1'
      --run-level=full_model --hardware-lane=${CARD} --junitxml=reports/junit.xml
    env:
      BENCHMARK_DIR: reports/benchmarks
    timeout_in_minutes: 180
    artifact_paths: reports/**/*
