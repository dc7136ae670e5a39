"""``python -m kernelscale.publish`` builds the book, from the top of a checkout."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    script = Path("book/_ext/build_book.py")
    if not script.is_file():
        sys.stderr.write(f"Error: There is no {script} here. Build the book from the top of a checkout.\n")
        sys.exit(2)
    runpy.run_path(str(script), run_name="__main__")
