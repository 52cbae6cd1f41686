"""Run the first example of each page that shows its picture, and keep that in docs/images.

Name some pages, such as `index tables`, to draw only those.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"

for page in [DOCS / f"{name}.md" for name in sys.argv[1:]] or sorted(DOCS.glob("*.md")):
    text = page.read_text("utf-8")
    example = next(iter(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)), "")
    for name in re.findall(r'save\("(\w+\.png)"\)', example):
        if f"(images/{name})" in text:
            with tempfile.TemporaryDirectory() as folder:
                seeded = f"import pyro\npyro.set_rng_seed(0)\n{example}"
                subprocess.run([sys.executable, "-c", seeded], cwd=folder, check=True)
                shutil.copy(Path(folder, name), DOCS / "images")
