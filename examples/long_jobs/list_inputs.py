"""list_inputs.py FOLDER URL: prints a row with the URL and the hash of each file in a folder that URL serves."""

import hashlib
import json
import sys
from pathlib import Path
from urllib.parse import quote

folder, base = Path(sys.argv[1]), sys.argv[2].rstrip("/")
for path in sorted(filter(Path.is_file, folder.iterdir())):
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    print(json.dumps({"url": f"{base}/{quote(path.name)}", "sha256": sha256}))
