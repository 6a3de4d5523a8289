"""The few calls of the Hub, GCS and Azure that their drivers make to list and read, served on loopback."""

import hashlib
import json
from urllib.parse import parse_qsl, unquote, urlsplit

from servers import Loopback, Quiet

DATE = "Mon, 05 Jan 2026 10:00:00 GMT"


class Store(Loopback):
    """`history` holds each version of all the files. `calls` names each request's kind. `refusal` answers all."""

    def __init__(self, handler, files):
        super().__init__(handler)
        self.history, self.calls, self.refusal = [files], [], None

    def replace(self, name, data):
        self.history.append(self.history[-1] | {name: data})


class StoreHandler(Quiet):
    def do_GET(self):
        target = urlsplit(self.path)
        if self.server.refusal:
            self.server.calls.append("refused")
            self.server.refusal(self)
        else:
            self.route(unquote(target.path), dict(parse_qsl(target.query)))

    do_HEAD = do_GET

    def send_json(self, value, status=200, **headers):
        self.send(status, json.dumps(value).encode(), Content_Type="application/json", **headers)

    def count(self, kind):
        self.server.calls.append(kind)


def children(files, prefix, delimiter):
    """The files and the folders that a listing shows."""
    names = sorted(name for name in files if name.startswith(prefix))
    deeper = {name for name in names if delimiter and "/" in name[len(prefix) :]}
    folders = {prefix + name[len(prefix) :].partition("/")[0] + "/" for name in deeper}
    return [name for name in names if name not in deeper], sorted(folders)


def commit(number):
    return hashlib.sha1(b"%d" % number).hexdigest()


class Hub(StoreHandler):
    """The dataset me/data. A download is redirected to `localhost`, which stands for the CDN's other origin."""

    def version(self, revision):
        commits = [commit(number) for number in range(len(self.server.history))]
        return commits.index(revision) if revision in commits else len(commits) - 1

    def route(self, path, query):
        if path.startswith("/cdn/"):
            self.count("leak" if self.headers["Authorization"] else "download")
            if self.command == "HEAD" or query.get("range", self.headers["Range"]) != self.headers["Range"]:
                return self.send(403)  # its address is signed for GET, and for any range that was asked
            _, _, version, name = path.split("/", 3)
            data = self.server.history[int(version)][name]
            self.send_range(data, ETag=f'"{hashlib.sha1(data).hexdigest()}"')
        elif self.headers["Authorization"] != "Bearer dummy":
            self.send(401)
        elif path.startswith("/datasets/me/data/resolve/"):
            self.count("resolve")
            revision, name = self.path.split("/", 6)[5:]
            if unquote(name) not in self.server.history[self.version(revision)]:
                return self.send(404)
            signed = f"{self.version(revision)}/{name}?range={self.headers['Range'] or ''}"
            self.send(302, Location=f"http://localhost:{self.server.server_port}/cdn/{signed}")
        elif path.startswith("/api/datasets/me/data/tree/"):
            self.count("api")
            revision, _, folder = path.removeprefix("/api/datasets/me/data/tree/").partition("/")
            self.send_tree(self.server.history[self.version(revision)], folder, query)
        else:
            self.count("api")
            self.send_json({"id": "me/data", "sha": commit(self.version(path.rpartition("/")[2]))})

    def send_tree(self, files, folder, query):
        names, folders = children(files, f"{folder}/" if folder else "", query["recursive"].lower() == "false")
        entries = [{"type": "directory", "path": name.rstrip("/"), "oid": "0"} for name in folders]
        entries += [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in names]
        start = int(query.get("cursor", 0))
        following = f"{self.server.url}{urlsplit(self.path).path}?recursive={query['recursive']}&cursor={start + 1000}"
        link = f'<{following}>; rel="next"' if start + 1000 < len(entries) else None
        self.send_json(entries[start : start + 1000], Link=link)


class Gcs(StoreHandler):
    """The bucket `data`, without versioning: a replaced generation is gone."""

    def describe(self, name):
        data = self.server.history[-1][name]
        generation = 1 + [files.get(name) for files in self.server.history].index(data)
        coding = {"contentEncoding": "gzip", "size": "20"} if name.endswith(".json") else {}
        return {"name": name, "size": str(len(data)), "generation": str(generation)} | coding

    def route(self, path, query):
        files, name = self.server.history[-1], path.partition("/o/")[2]
        self.count("download" if path.startswith("/download/") else "look-up")
        if not name:
            names, folders = children(files, query.get("prefix", ""), query.get("delimiter"))
            self.send_json({"kind": "storage#objects", "items": list(map(self.describe, names)), "prefixes": folders})
        elif name not in files or query.get("generation") not in (None, self.describe(name)["generation"]):
            self.send_json({"error": {"code": 404, "message": "No such object"}}, 404)
        elif not path.startswith("/download/"):
            self.send_json(self.describe(name))
        elif "contentEncoding" in self.describe(name):
            self.send(200, files[name])
        else:
            self.send_range(files[name])


class Azure(StoreHandler):
    """The container `data` of the account `acct`."""

    def route(self, path, query):
        files, name = self.server.history[-1], path.removeprefix("/acct/data").lstrip("/")
        self.count("download" if name and self.command == "GET" else "look-up")
        if query.get("comp") == "list":
            names, folders = children(files, query.get("prefix", ""), query.get("delimiter"))
            entries = [f"<BlobPrefix><Name>{folder}</Name></BlobPrefix>" for folder in folders] + [
                f"<Blob><Name>{name}</Name><Properties><Content-Length>{len(files[name])}</Content-Length>"
                f"<Last-Modified>{DATE}</Last-Modified><Etag>listed</Etag><BlobType>BlockBlob</BlobType>"
                "</Properties></Blob>"
                for name in names
            ]
            body = f'<EnumerationResults ContainerName="data"><Blobs>{"".join(entries)}</Blobs></EnumerationResults>'
            self.send(200, body.encode(), Content_Type="application/xml")
        elif name in files:
            headers = {"ETag": f'"{hashlib.sha1(files[name]).hexdigest()}"', "x_ms_blob_type": "BlockBlob"}
            self.send_range(files[name], "x-ms-range", Last_Modified=DATE, **headers)
        else:
            self.send(404 if name else 200, x_ms_error_code="BlobNotFound" if name else None)
