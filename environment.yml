# From the top of a checkout:
#   micromamba create -f environment.yml && micromamba activate kernelscale
#   python book/_ext/build_book.py    # builds the book into _build/html
# Conda supplies Python; pip installs the same pinned versions that `make book` uses.
name: kernelscale
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[book,test,upstream]
