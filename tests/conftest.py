"""The site's build is no part of the package. Its modules are imported from their folder, as Sphinx does."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "book/_ext"))
