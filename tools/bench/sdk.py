"""Times the Python SDK for sdks.go: each line of input names a call, and is answered with its milliseconds."""

import sys
import time

from airlock import Sandbox

box = Sandbox.get(sys.argv[1])
for line in sys.stdin:
    start = time.perf_counter()
    match line.split():
        case ["command"]:
            box.run(["true"]).check()
        case ["upload", path]:
            box.files.upload(path, "/bench")
        case ["download", path]:
            box.files.download("/bench", path)
    print(1000 * (time.perf_counter() - start), flush=True)
