name: gradcheck-cli
description: Check PyTorch gradients, annotate the faulty lines and write a job summary.

inputs:
  args:
    description: >-
      What follows `gradcheck-cli`, split as a shell would, with nothing expanded.
      The default runs the targets in pyproject.toml.
    default: run
  working-directory:
    description: The folder to run in.
    default: "."
  python:
    description: The Python in which your project and its torch are installed.
    default: python
  install:
    description: Whether to install gradcheck-cli, at the version of this action, into that Python first.
    default: "true"
  cache:
    description: Whether to keep the builds of kernels and extensions between runs.
    default: "true"

outputs:
  status:
    description: The exit status. 0 passed, 1 failed, 2 could not run, 3 inconclusive.
    value: ${{ steps.check.outputs.status }}
  report:
    description: The path of the HTML report, to upload as an artifact.
    value: ${{ steps.check.outputs.report }}

runs:
  using: composite
  steps:
    - if: inputs.install == 'true'
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
      run: '"$PYTHON" -m pip install -q "$GITHUB_ACTION_PATH/../../.."'
    # Each entry is named by all that went into it, so any earlier cache is safe to start from.
    - if: inputs.cache == 'true'
      uses: actions/cache@v4
      with:
        path: ~/.cache/gradcheck-cli
        key: gradcheck-cli-${{ runner.os }}-${{ runner.arch }}-${{ hashFiles('**/*.cu', '**/*.cuh', '**/*.cpp', '**/*.cc', '**/*.h', '**/*.hpp', '**/setup.py', '**/pyproject.toml') }}
        restore-keys: gradcheck-cli-${{ runner.os }}-${{ runner.arch }}-
    - id: check
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      # The inputs come in through the environment, so that none is ever read as shell code.
      env:
        PYTHON: ${{ inputs.python }}
        ARGS: ${{ inputs.args }}
      run: |
        report=$(mktemp -d "$RUNNER_TEMP/gradcheck.XXXXXX")/gradcheck.html
        status=0
        "$PYTHON" "$GITHUB_ACTION_PATH/launch.py" "$ARGS" --output github:- --output "$report" || status=$?
        echo "status=$status" >> "$GITHUB_OUTPUT"
        echo "report=$report" >> "$GITHUB_OUTPUT"
        exit "$status"
