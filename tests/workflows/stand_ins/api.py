"""A loopback stand-in for the REST API. A token is the list of what it may write."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qs, urlsplit

REPOSITORY = "team/suite"
BOT = "github-actions[bot]"
OWN_ID, FORK_ID = 1, 2


def run_event(sha, number=1, event="pull_request", conclusion="success"):
    """Return the payload that announces a finished run."""
    run = {"id": number, "event": event, "conclusion": conclusion, "html_url": f"/runs/{number}"}
    head = {"head_sha": sha, "head_branch": "change", "head_repository": {"id": OWN_ID}}
    return {"workflow_run": run | head}


class Api(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pulls, self.issues, self.comments = [], [], []
        self.faults = {}
        """By method, the statuses to answer its coming requests with."""
        self.fault_headers = {}
        self.authorizations = []
        self._ids = count(1)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def add(self, collection, author=BOT, **fields):
        number = next(self._ids)
        made = {"id": number, "number": number, "html_url": f"{self.url}/{number}"}
        collection.append(made | {"state": "open", "user": {"login": author}} | fields)
        return collection[-1]

    def add_pull(self, sha, source=OWN_ID, ref="change"):
        return self.add(self.pulls, "dev", head={"sha": sha, "ref": ref, "repo": {"id": source}})

    def answer(self, method, path, fields, may_write):
        number = int(found[0]) if (found := re.search(r"\d+", path)) else None
        needed = "pull-requests" if "comments" in path else "issues"
        if method != "GET" and needed not in may_write:
            return 403, {"message": "Resource not accessible by integration"}
        if len(fields.get("body", "")) > 65_536:
            return 422, {"message": "Body is too long"}
        match method, re.sub(r"\d+", "N", path):
            case "GET", "pulls":
                return 200, self.pulls
            case "GET", "issues":
                pulls = [pull | {"pull_request": {}} for pull in self.pulls]
                return 200, [issue for issue in pulls + self.issues if issue["state"] == "open"]
            case "GET", "issues/N/comments":
                return 200, [comment for comment in self.comments if comment["on"] == number]
            case "POST", "issues":
                return 201, self.add(self.issues, **fields)
            case "POST", "issues/N/comments":
                return 201, self.add(self.comments, on=number, **fields)
            case "PATCH", "issues/N" | "issues/comments/N":
                posts = self.comments if "comments" in path else self.issues
                (post,) = (post for post in posts if post["id"] == number)
                post.update(fields)
                return 200, post
        return 404, {"message": "Not Found"}


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        api, url = self.server, urlsplit(self.path)
        api.authorizations.append(authorization := self.headers.get("Authorization", ""))
        fields = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if faults := api.faults.get(self.command):
            status, reply = faults.pop(0), {"message": "Server Error"}
        else:
            path = url.path.removeprefix(f"/repos/{REPOSITORY}/")
            may_write = authorization.removeprefix("Bearer ").split(",")
            status, reply = api.answer(self.command, path, fields, may_write)
        if isinstance(reply, list):
            query = {key: int(value) for key, (value,) in parse_qs(url.query).items()}
            size = min(query.get("per_page", 30), 100)
            reply = reply[(query.get("page", 1) - 1) * size :][:size]
        self.send_response(status)
        for name, value in api.fault_headers.items() if status >= 400 else ():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = do_PATCH = serve

    def log_message(self, *_):
        pass
