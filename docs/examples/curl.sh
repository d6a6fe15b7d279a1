#!/bin/sh
# Runs a command in a new sandbox. First: eval "$(airlock env)"
set -eu
call() {
	path=$1 && shift
	curl -sS --fail-with-body -H "Authorization: Bearer $AIRLOCK_API_KEY" "$AIRLOCK_URL/v1/$path" "$@"
}
field() { python3 -c "import json, sys; print(json.load(sys.stdin)['$1'], end='')"; }

id=$(call sandboxes -d '{"ttl": "600s"}' | field id)
echo 'print(6 * 7)' | call "sandboxes/$id/files?path=answer.py" -T - >/dev/null
call "sandboxes/$id/exec" -d '{"command": "python3 answer.py"}' | field stdout
call "sandboxes/$id" -X DELETE >/dev/null
