name: winnow
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - bubblewrap  # Linux only, as is the next: remove both on macOS
  - libseccomp
  - pip:
      - --constraint constraints.txt
      - --editable .[dev]
