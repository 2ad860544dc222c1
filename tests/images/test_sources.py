"""Where an image may come from, with servers and files that the tests set up."""

import base64
import gzip
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, urlsplit

import pytest

from core.config import EngineConfig
from core.loader.images import limits
from core.loader.images.sources import Sources

DATA = bytes(range(256)) * 3 + b"!"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, dict(self.headers)))
        url = urlsplit(self.path)
        status, headers, body = 200, {}, DATA
        if url.path == "/redirect":
            status, headers = 302, {"Location": parse_qs(url.query)["to"][0], "Set-Cookie": "a=b"}
        elif url.path == "/loop":
            status, headers = 307, {"Location": "/loop"}
        elif url.path == "/missing":
            status = 404
        elif url.path == "/cut":
            headers = {"Content-Length": 2 * len(DATA)}
        elif url.path == "/huge":
            headers = {"Content-Length": 1 << 40}
        elif url.path == "/long":
            body = bytes(2 << 20)
        elif url.path in ("/packed", "/bomb"):
            headers = {"Content-Encoding": "gzip"}
            body = gzip.compress(DATA if url.path == "/packed" else bytes(8 << 20))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        try:
            self.wfile.write(body)
            while url.path == "/drip" and not self.server.stopping.wait(0.02):
                self.wfile.write(b".")
        except ConnectionError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture
def hosts():
    """Two servers on loopback. The tests allow the first."""
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for each in servers:
        each.seen, each.stopping = [], threading.Event()
        each.name = f"127.0.0.1:{each.server_port}"
        each.url = f"http://{each.name}"
        threading.Thread(target=each.serve_forever, args=[0.005], daemon=True).start()
    yield servers
    for each in servers:
        each.stopping.set()
        each.shutdown()
        each.server_close()


def read(*sources, **options):
    files = Sources(EngineConfig(model="m", **options)).read(
        dict(enumerate(sources)), limits.Allowance()
    )
    return [files[index] for index in range(len(sources))]


def test_a_data_url_is_read_however_clients_spell_it():
    text = base64.b64encode(DATA).decode()
    spellings = [
        text,
        text.rstrip("="),
        quote(text, safe=""),
        base64.urlsafe_b64encode(DATA).decode(),
        base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
    ]
    heads = "data:image/png;base64,", " DATA:image/jpg;charset=utf-8;BASE64,", "data:;base64,"
    assert set(read(*(head + each for head in heads for each in spellings))) == {DATA}


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("data:image/png;base64," + "A" * 100_000 + "*", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png," + "A" * 100_000, "must begin as"),
        ("A" * 100_000, "must begin with"),
        ("file:cat.png", "must begin with"),
        ("file:///" + "a" * 100_000, "allowed_local_media_path"),
    ],
    ids=range(6),
)
def test_a_bad_url_is_named_and_not_quoted(url, reason):
    with pytest.raises(ValueError, match=f"Image 2 cannot be used: .*{reason}") as raised:
        read(DATA, url)
    assert len(str(raised.value)) < 250


def test_files_are_read_only_under_the_allowed_folder(tmp_path):
    for name in "in/a b.png", "inner/secret.png":
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(DATA)
    folder, good, secret = tmp_path / "in", tmp_path / "in/a b.png", tmp_path / "inner/secret.png"
    for name, target in {"own": good, "link": secret, "out": secret.parent}.items():
        (folder / name).symlink_to(target)
    (tmp_path / "alias").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    allowed = {"allowed_local_media_path": tmp_path / "alias"}
    assert read(good.as_uri(), good, f"file://localhost{folder}/own", **allowed) == [DATA] * 3
    outside = "../inner/secret.png", "%2e%2e/inner/secret.png", "link", "out/secret.png", "../none"
    refused = dict.fromkeys(outside, "not under") | {"pipe": "not a regular", "": "not a regular"}
    for name, reason in (refused | {"none": "No such file", "a" * 5000: "limit"}).items():
        with pytest.raises(ValueError, match=reason):
            read(f"file://{folder}/{name}", **allowed)
    for source in good, good.as_uri():
        with pytest.raises(ValueError, match="--allowed-local-media-path"):
            read(source)
    with pytest.raises(ValueError, match="is not a folder"):
        read(allowed_local_media_path=good)


def test_nothing_is_fetched_unless_its_host_is_listed(hosts):
    good, other = hosts
    with pytest.raises(ValueError, match="--allowed-media-domains"):
        read(f"{good.url}/a")
    for url in (
        f"{other.url}/a",
        f"http://{good.name}@{other.name}/a",
        f"http://user:word@{good.name}/a",
        f"http://{other.name}\\@{good.name}/a",
        f"http://{other.name}#@{good.name}/a",
        f"{good.url}/a\r\nX: y",
        f"http:/{good.name}/a",
    ):
        with pytest.raises(ValueError, match="Image 2"):
            read(f"{good.url}/a", url, allowed_media_domains=[good.name])
    assert good.seen == other.seen == []
    urls = f"{good.url}/a", f"{other.url}/packed"
    assert read(*urls, allowed_media_domains=["127.0.0.1"]) == [DATA, DATA]


def test_each_redirect_is_checked(hosts, tmp_path):
    good, other = hosts
    (tmp_path / "a").write_bytes(DATA)
    allowed = {"allowed_media_domains": [good.name], "allowed_local_media_path": tmp_path}
    for target in other.url, f"//{other.name}/", f"http://a:b@{good.name}/", f"file://{tmp_path}/a":
        with pytest.raises(ValueError, match="a redirect"):
            read(f"{good.url}/redirect?to={quote(f'/redirect?to={target}')}", **allowed)
    with pytest.raises(ValueError, match="redirects more than 5 times"):
        read(f"{good.url}/loop", **allowed)
    assert other.seen == []
    assert read(f"{good.url}/redirect?to=/a", **allowed) == [DATA]


def test_a_fetch_uses_no_proxy_password_or_cookie(hosts, tmp_path, monkeypatch):
    good, proxy = hosts
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password mine\n")
    for name in "http_proxy", "HTTP_PROXY", "all_proxy":
        monkeypatch.setenv(name, proxy.url)
    for name, value in {"NETRC": tmp_path / "netrc", "no_proxy": "", "NO_PROXY": ""}.items():
        monkeypatch.setenv(name, str(value))
    assert read(f"{good.url}/redirect?to=/a", allowed_media_domains=[good.name]) == [DATA]
    assert len(good.seen) == 2 and proxy.seen == []
    assert all(headers.keys().isdisjoint({"Authorization", "Cookie"}) for _, headers in good.seen)


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        *((path, "limit of 1 MiB") for path in ("huge", "long", "bomb")),
        ("missing", "status 404"),
        ("cut", "failed with ClientPayloadError"),
        ("drip", "did not come within"),
    ],
)
def test_a_fetch_has_limits(hosts, monkeypatch, path, reason):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "FETCH_SECONDS", 0.2 if path == "drip" else 60)
    with pytest.raises(ValueError, match=reason) as raised:
        read(f"{hosts[0].url}/{path}?token=SECRET", allowed_media_domains=[hosts[0].name])
    assert "SECRET" not in str(raised.value)


def test_the_files_of_a_prompt_share_a_limit(hosts, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "MAX_PROMPT_BYTES", 3 * len(DATA) - 1)
    (tmp_path / "a").write_bytes(DATA)
    allowed = {"allowed_media_domains": [hosts[0].name], "allowed_local_media_path": tmp_path}
    assert read(tmp_path / "a", hosts[0].url, **allowed) == [DATA, DATA]
    with pytest.raises(ValueError, match="in all; send fewer"):
        read(DATA, tmp_path / "a", hosts[0].url, **allowed)
