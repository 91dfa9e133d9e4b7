name: winnow
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - bubblewrap  # Linux only: remove this line on macOS
  - pip:
      - --constraint constraints.txt
      - --editable .[dev]
