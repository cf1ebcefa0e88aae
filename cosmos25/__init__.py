"""What the Cosmos-Predict2.5 scripts draw on. Importing the package itself loads no library."""

import sys

from cosmos25.compatibility.moved_modules import MovedModules

sys.meta_path.append(MovedModules())
