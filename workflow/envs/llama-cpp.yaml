# Read only with --software-deployment-method conda. It has no Python, so the converter runs in Winnow's.
# The package has no converter: see docs/gguf.md.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - llama.cpp>=9222
