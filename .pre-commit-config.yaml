# The hooks use .venv, so they run the versions that CI runs. `scripts/install.sh test` makes it.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(python|sgl_kernel)/.*\.py$
        pass_filenames: false
