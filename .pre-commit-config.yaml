# The tools come from the environment that `make lint` builds, so they agree with CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^omni_duplex/.*\.py$
        pass_filenames: false
      - id: import-layers
        name: import layers
        entry: .venv/bin/lint-imports
        language: system
        files: ^omni_duplex/.*\.py$
        pass_filenames: false
      - id: test-marks
        name: every test has a level and a platform
        entry: .venv/bin/python -m pytest --collect-only -qq
        language: system
        files: ^tests/
        pass_filenames: false
