"""However a stream is split, and wherever it is cut, the events are those that arrived whole."""

import json
import random
import sys

from airlock._wire import EventParser
from airlock.errors import AirlockError

PARTS = ["a", "€", "😀", "\u2028", "\u0085", "\ufeff", "\n", "\r", '"', "data: ", "event: error", "\0"]

for seed in range(int(sys.argv[1])):
    choose = random.Random(seed)
    events = [{"text": "".join(choose.choices(PARTS, k=choose.randrange(9)))} for _ in range(choose.randrange(7))]
    stream, ends = b"", []
    for event in events:
        stream += choose.choice([b"", b": ping\n\n"])
        stream += f"event: stdout\nid: 1-2\ndata: {json.dumps(event, ensure_ascii=False)}\n\n".encode()
        ends.append(len(stream) - 1)
    stream += b'event: error\ndata: {"code": 14, "message": "cut", "details": []}\n'
    rest = stream[: choose.choice([len(stream), choose.randrange(len(stream))])]
    want = [event for event, end in zip(events, ends, strict=True) if end <= len(rest)]
    if rest == stream:
        want.append("cut")
    parser, got = EventParser(), []
    try:
        while rest:
            size = choose.randint(1, 40)
            piece, rest = rest[:size], rest[size:]
            got.extend(parser.feed(piece))
    except AirlockError as error:
        got.append(str(error))
    assert got == want, f"seed {seed}: {got} != {want}"
