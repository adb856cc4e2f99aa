"""Talking to a review server as its page does."""

import gzip
import json
import time
import uuid
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import nibabel
import numpy as np

NAME = "phantom04"


class Refused(Exception):
    pass


class Client:
    def __init__(self, url):
        self.port, self.token = urlsplit(url).port, url.partition("token=")[2]

    def request(self, path, body=None, **headers):
        connection = HTTPConnection("127.0.0.1", self.port)
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        content = response.read()
        connection.close()
        is_packed = response.getheader("Content-Encoding")
        return response, gzip.decompress(content) if is_packed else content

    def get(self, path, **query):
        return self._answer(*self.request(f"/{self.token}/api/{path}?{urlencode(query)}"))

    def post(self, path, **body):
        body.setdefault("id", uuid.uuid4().hex)
        return self._answer(*self.request(f"/{self.token}/api/{path}", json.dumps(body)))

    def _answer(self, response, content):
        if response.status != 200:
            raise Refused(content.decode())
        kind = response.getheader("X-Value-Type")
        return np.frombuffer(content, kind) if kind else json.loads(content)

    def row(self, name=NAME):
        return next(row for row in self.get("state")["rows"] if row["name"] == name)

    def seen(self, path, name=NAME, **body):
        """Act on a scan's labels as they are now."""
        return self.post(path, name=name, seen=self.get("scan", name=name)["revision"], **body)

    def paint(self, name=NAME, **changed):
        """By default, five voxels of background in a corner become label 1."""
        stroke = {"axis": 0, "index": 1, "runs": [[2, 5]]}
        stroke |= {"changes": {0: 1}, "image": self.get("scan", name=name)["image"]}
        return self.post("stroke", name=name, **stroke | changed)

    def task(self, path, **body):
        self.post(path, **body)
        eventually(lambda: not self.get("state")["task"]["is_running"])
        return self.get("state")["task"]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.03)


def labels_in(folder, name=NAME):
    return np.asarray(nibabel.load(folder / f"{name}.nii.gz").dataobj)
