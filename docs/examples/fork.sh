#!/usr/bin/env bash
# Forks a live Python process to try three approaches, each on its own copy of its memory.
# It needs a running stack, and airlock on the PATH:
#   PATH=$PWD/bin:$PATH docs/examples/fork.sh
set -euo pipefail

label=example=fork-$$
trap 'airlock rm --label $label' EXIT
parent=$(airlock create --label $label)

# The process builds its data once, then runs whatever is written to /run/ask.
airlock exec "$parent" -- mkfifo /run/ask /run/answer
airlock exec "$parent" --detach -- python3 -c '
import os, random
weights = [random.randint(10, 70) for _ in range(2000)]

def pack():
    """Empties weights into boxes of 100, and counts the boxes."""
    boxes = []
    while weights:
        w = weights.pop(0)
        i = next((i for i, room in enumerate(boxes) if room >= w), len(boxes))
        if i == len(boxes):
            boxes.append(100)
        boxes[i] -= w
    return len(boxes)

while True:
    with open("/run/ask") as ask:
        code = ask.read()
    with open("/run/answer", "w") as answer:
        print(f"pid {os.getpid()}, total weight {sum(weights)}:", eval(code), file=answer)
' >/dev/null

ask() { printf %s "$2" | airlock exec "$1" -i -- sh -c 'cat >/run/ask; cat /run/answer'; }
echo "parent    $(ask "$parent" 'f"{len(weights)} items"')"

approaches=('weights.reverse()' 'weights.sort()' 'weights.sort(reverse=True)')
children=$(airlock fork "$parent" -n 3)
n=0
for child in $children; do
	echo "child $((n + 1))   $(ask "$child" "${approaches[n]} or f'{pack()} boxes'") after ${approaches[n]}"
	n=$((n + 1))
done

# The children used up their lists. The parent still has its own.
echo "parent    $(ask "$parent" 'f"{len(weights)} items"')"
