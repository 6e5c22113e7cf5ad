# Cases import your project and its torch, so the hooks use the gradcheck-cli in your own environment.
- id: gradcheck
  name: check gradients
  description: Run the targets in pyproject.toml when code or the configuration has changed.
  entry: gradcheck-cli run
  language: system
  files: '(\.(py|c|cc|cpp|cu|cuh|h|hpp)|(^|/)pyproject\.toml)$'
  pass_filenames: false
  require_serial: true
- id: gradcheck-changed
  name: check the gradients of changed cases
  description: Run only the case files that have changed.
  entry: gradcheck-cli run
  language: system
  files: '(^|/)(case_[^/]*|[^/]*_cases)\.py$'
  require_serial: true
- id: gradcheck-compare
  name: compare two training runs
  description: Compare the two sides in `args`, such as a recording and a command, when code has changed.
  entry: gradcheck-cli compare
  language: system
  files: '\.(py|c|cc|cpp|cu|cuh|h|hpp)$'
  pass_filenames: false
  require_serial: true
