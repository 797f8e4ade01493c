"""A flat Cloud Storage bucket on loopback: the part of the JSON API that gcsfs and TensorStore use.

As a script, it runs a command line against it: bucket_server.py DETECTOR [FLAG ...]
"""

import http.server
import itertools
import json
import re
import sys
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "bucket"


class BucketServer(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), BucketHandler)
        self.objects, self.uploads = {}, {}  # (generation, content) and partial content, by name.
        self.generations = itertools.count(1)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def get_environment(self):
        """Returns variables that send both clients here, and switch off their look-ups of credentials and hosts."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_NO_TELEMETRY": "1",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "EPATH_USE_TF": "false",
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "token",
            "GCE_METADATA_ROOT": self.url.removeprefix("http://"),
        }

    def put(self, name, content):
        self.objects[name] = next(self.generations), content
        return self.describe(name, *self.objects[name])

    def describe(self, name, generation, content):
        times = dict.fromkeys(("updated", "timeCreated"), "2027-01-01T00:00:00.000Z")
        sizes = {"size": str(len(content)), "generation": str(generation), "metageneration": "1"}
        return {"kind": "storage#object", "bucket": BUCKET, "name": name, **sizes, **times}

    def list_objects(self, query):
        prefix, delimiter, items, prefixes = query.get("prefix", ""), query.get("delimiter"), [], set()
        for name, entry in sorted(self.objects.copy().items()):
            if not name.startswith(prefix) or not query.get("startOffset", "") <= name < query.get("endOffset", "~"):
                continue
            head, separator, _ = name.removeprefix(prefix).partition(delimiter or "\0")
            prefixes.add(prefix + head + separator) if separator else items.append(self.describe(name, *entry))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}


class BucketHandler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *arguments):
        pass

    def handle_request(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content, headers = self.route(url.path, dict(parse_qsl(url.query)), body)
        if status >= 400:
            content = {"error": {"code": status, "message": self.responses[status][0]}}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json", "Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def route(self, path, query, body):
        server = self.server
        if path.startswith("/batch/"):  # Of deletions.
            names = [unquote(name) for name in re.findall(r"DELETE \S+/o/([^\s?]+)", body.decode())]
            parts = [f"--part\nHTTP/1.1 {204 if server.objects.pop(name, None) else 404}\n" for name in names]
            return 200, "".join([*parts, "--part--"]).encode(), {"Content-Type": "multipart/mixed; boundary=part"}
        _, *parts = [unquote(part) for part in path.partition(f"/b/{BUCKET}")[2].split("/")]
        name = query.get("name") or (parts[1] if len(parts) > 1 else None)
        generation, content = entry = server.objects.get(name, (0, None))
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412, None, {}
        if path.startswith("/upload/"):
            return self.upload(name, query, body)
        if name is None:
            return 200, server.list_objects(query) if parts else {"kind": "storage#bucket", "name": BUCKET}, {}
        if content is None:
            return 404, None, {}
        if self.command == "DELETE":
            del server.objects[name]
            return 204, b"", {}
        if self.command == "POST":  # rewriteTo or moveTo.
            resource = server.put(parts[-1], content)
            return 200, (server.objects.pop(name) and resource) if "moveTo" in parts else {"done": True}, {}
        if int(query.get("ifGenerationNotMatch", -1)) == generation:
            return 304, b"", {}
        if query.get("alt") != "media":
            return 200, server.describe(name, *entry), {}
        headers = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if not (byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        part = content[int(byte_range[1]) : int(byte_range[2] or len(content)) + 1]
        last = int(byte_range[1]) + len(part) - 1
        return 206, part, headers | {"Content-Range": f"bytes {byte_range[1]}-{last}/{len(content)}"}

    def upload(self, name, query, body):
        server, kind = self.server, query.get("uploadType")
        if kind == "resumable":
            server.uploads[name] = b""
            return 200, {}, {"Location": server.url + self.path.replace("=resumable", "=chunk")}
        if kind == "chunk":
            server.uploads[name] += body
            if self.headers["Content-Range"].endswith("*"):
                return 308, b"", {"Range": f"bytes=0-{len(server.uploads[name]) - 1}"}
            body = server.uploads.pop(name)
        if kind == "multipart":
            metadata, media = (part.partition(b"\n\n")[2][:-1] for part in body.split(body.split(b"\n")[0])[1:3])
            name, body = json.loads(metadata)["name"], media
        return 200, server.put(name, body), {}


if __name__ == "__main__":
    from orbax.checkpoint._src.path import gcs_utils

    from common.cli import main

    # Orbax would ask Google's control plane, which has no endpoint setting, whether the bucket is flat.
    with mock.patch.object(gcs_utils, "_get_bucket_info", lambda name: gcs_utils._BucketInfo()):
        raise SystemExit(main.main(sys.argv[1], sys.argv[2:]))
