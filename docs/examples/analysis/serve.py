"""Evaluates the expression that is posted to it, with pandas imported already."""

from http.server import BaseHTTPRequestHandler, HTTPServer

import pandas


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        expression = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            status, answer = 200, eval(expression, {"pd": pandas})
        except Exception as error:
            status, answer = 400, repr(error)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(f"{answer}\n".encode())


HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
