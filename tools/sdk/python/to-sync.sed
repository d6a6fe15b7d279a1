# Turns asynchronous Python into its synchronous twin. For `sed -E -f`.
s/\basync (def|for|with) /\1 /g
s/\bawait //g
s/\bAsync([A-Z])/\1/g
s/__a(enter|exit)__/__\1__/g
s/\.a(close|read|iter_bytes)\b/.\1/g
