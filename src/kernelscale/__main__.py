"""``python -m kernelscale`` is the ``kernelscale`` command."""

from kernelscale.cli import main

if __name__ == "__main__":
    main()
