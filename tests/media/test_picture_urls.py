"""data:, file: and http(s): URLs. Every socket here is a mock's, on loopback; other addresses are only judged."""

import base64
import os
import socket
import ssl
import time
from dataclasses import replace

import pytest
import trustme

from octavo.core.engine_args import EngineArgs
from octavo.core.errors import SettingError
from octavo.media import fetch as fetching
from octavo.media.addresses import is_public
from octavo.media.errors import PictureError
from octavo.media.settings import MediaSettings
from octavo.media.sources import read_url
from tests.support.picture_files import Site

FILE = bytes(range(256)) * 202 + b"\xfb"
PUBLIC = "8.8.8.8 172.32.0.1 100.128.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808"
NOT_PUBLIC = """0.0.0.0 0.1.2.3 127.0.0.1 127.255.0.9 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1
    100.100.100.200 168.63.129.16 192.0.0.192 192.0.2.1 192.88.99.1 198.18.0.1 224.0.0.1 239.1.1.1 240.0.0.1
    255.255.255.255 :: ::1 fe80::1 fe80::1%lo fec0::1 fc00::1 fd00:ec2::254 ff0e::1 2001:db8::1 3fff::1 100::1
    ::ffff:127.0.0.1 ::ffff:a9fe:a9fe ::ffff:224.0.0.1 ::127.0.0.1 ::8.8.8.8 ::ffff:0:10.0.0.1 64:ff9b::a00:1
    64:ff9b:1::808:808 2002:7f00:1:: 2001:0:808:808::1"""


def settings(*hosts, folder=None, **rules):
    read = MediaSettings.read(EngineArgs("m", allowed_media_domains=list(hosts), allowed_local_media_path=folder))
    return replace(read, fetching=replace(read.fetching, **rules))


def redirect(location):
    return lambda write: write(f"HTTP/1.0 302 Found\r\nLocation: {location}\r\n\r\n".encode())


def repeating(head, piece, pause):
    def answer(write):
        write(head)
        while True:
            write(piece)
            time.sleep(pause)

    return answer


@pytest.fixture
def site():
    with Site({"/a": FILE}) as mock:
        yield mock


def test_which_addresses_are_public():
    assert [address for address in f"{PUBLIC} {NOT_PUBLIC}".split() if is_public(address)] == PUBLIC.split()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]", "①②⑦.0.0.1"])
def test_loopback_is_refused_however_it_is_spelled(site, host):
    with pytest.raises(PictureError, match="no public address"):
        read_url(f"http://{host}:{site.server_port}/a", settings())
    assert site.requests == []


def test_listed_hosts_may_be_private_and_are_the_only_ones(site):
    site.pages |= {"/b%20%C3%A9?x=1": redirect("a"), "/out": redirect(f"http://localhost:{site.server_port}/a")}
    assert read_url(f"{site.url}/b é?x=1#part", settings("127.0.0.1")) == FILE
    with pytest.raises(PictureError, match="on localhost, which is not one of --allowed-media-domains"):
        read_url(f"{site.url}/out", settings("127.0.0.1"))
    assert site.requests == ["/b%20%C3%A9?x=1", "/a", "/out"]


def test_each_hop_is_resolved_once_and_judged(site, monkeypatch):
    """The name is public when it is first resolved, and private ever after."""
    verdicts, names, resolve = iter([True]), [], socket.getaddrinfo

    def getaddrinfo(host, *arguments, **keywords):
        names.append(host)
        return resolve("127.0.0.1", *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(fetching, "is_public", lambda address: next(verdicts, False))
    site.pages["/b"] = redirect("/a")
    with pytest.raises(PictureError, match="no public address"):
        read_url(f"http://localhost:{site.server_port}/b", settings())
    assert (names, site.requests) == (["localhost", "127.0.0.1", "localhost"], ["/b"])


def test_a_proxy_in_the_environment_is_not_used(site, monkeypatch):
    with Site({}) as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert read_url(f"{site.url}/a", settings("127.0.0.1")) == FILE and proxy.requests == []


@pytest.mark.parametrize(
    ("page", "rules", "problem"),
    [
        (None, {}, "HTTP status 404"),
        (redirect("/b"), {}, "more than 5 times"),
        (redirect("file:///a"), {}, "neither http: nor https:"),
        (redirect("/a"), {"follows_redirects": False}, "VLLM_MEDIA_URL_ALLOW_REDIRECTS"),
        (lambda write: write(b"SSH-2.0-secret\r\n"), {}, r"\(the answer is not valid HTTP\)$"),
        (lambda write: write(b"HTTP/1.0 200 OK\r\nContent-Length: 9\r\n\r\nab"), {}, "closed before its end"),
        (lambda write: write(b"HTTP/1.0 200 OK\r\nContent-Length: 99999999\r\n\r\n"), {}, "larger than 64 MiB"),
        (repeating(b"HTTP/1.0 200 OK\r\n\r\n", FILE, 0), {"max_bytes": 1 << 20}, "larger than 1 MiB"),
        (repeating(b"HTTP/1.0 200 OK\r\n\r\n", b"a", 0.01), {"timeout_seconds": 0.2}, "within 0.2 seconds"),
        (repeating(b"HTTP/1.0 200 OK\r\nA: ", b"a", 0.01), {"timeout_seconds": 0.2}, "within 0.2 seconds"),
    ],
)
def test_a_site_that_misbehaves(site, page, rules, problem):
    site.pages["/b"] = page
    with pytest.raises(PictureError, match=problem):
        read_url(f"{site.url}/b", settings("127.0.0.1", **{"timeout_seconds": 100} | rules))


def test_https_checks_the_certificate(monkeypatch):
    authority, client = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("localhost").configure_cert(server := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    authority.configure_trust(client)
    allowed = settings("LocalHost.", "127.0.0.1", timeout_seconds=100)
    with Site({"/a": FILE}, server) as site:
        with pytest.raises(PictureError, match="certificate is refused"):
            read_url(f"https://localhost:{site.server_port}/a", allowed)
        monkeypatch.setattr(fetching, "_tls", lambda: client)
        assert read_url(f"https://localhost:{site.server_port}/a", allowed) == FILE
        with pytest.raises(PictureError, match="mismatch"):
            read_url(f"{site.url}/a", allowed)


def test_data_urls_as_tools_write_them():
    text = base64.b64encode(FILE).decode()
    forms = [text, text.rstrip("="), text.replace("=", "%3D"), base64.encodebytes(FILE).decode()]
    for form in [*forms, base64.urlsafe_b64encode(FILE).decode()]:
        assert read_url(f"data:image/jpeg;charset=utf-8;base64,{form}", settings()) == FILE


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("data:image/png;base64,b'AAAA'", "not valid base64"),
        ("data:image/png;base64,éééééééé", "not valid base64"),
        ("data:image/svg+xml,<svg/>", "without ;base64"),
        ("iVBORw0KGgo=", "must be a data:"),
        ("ftp://127.0.0.1/a", "must be a data:"),
        ("http://me:secret@127.0.0.1/a", "user name"),
        ("http:///a", "without a valid host"),
        ("http://127.0.0.1:port/a", "malformed"),
        ("file:///a", "needs --allowed-local-media-path"),
    ],
)
def test_urls_that_are_refused(url, problem):
    with pytest.raises(PictureError, match=problem):
        read_url(url, settings())


def test_files_stay_under_their_folder(tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    (tmp_path / "pictures-2").write_bytes(b"secret")
    (folder / "a é.png").write_bytes(FILE)
    (folder / "inner").symlink_to("a é.png")
    (folder / "outer").symlink_to("../pictures-2")
    (folder / "up").symlink_to("..")
    (tmp_path / "alias").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    allowed = settings(folder=str(tmp_path / "alias"))
    for url in ((folder / "a é.png").as_uri(), f"file://localhost{tmp_path}/alias/inner"):
        assert read_url(url, allowed) == FILE
    outside = ("/outer", "/up/pictures-2", "/../pictures-2", "/%2e%2e/pictures-2", "-2", "/../absent")
    problems = dict.fromkeys(outside, "not an absolute path under") | {
        "/absent": "No such file",
        "/a%00": "not a valid",
    }
    for ending, problem in (problems | dict.fromkeys(("/pipe", ""), "not a regular file")).items():
        with pytest.raises(PictureError, match=problem):
            read_url(f"file://{folder}{ending}", allowed)
    with pytest.raises(PictureError, match="larger than"):
        read_url(f"file://{folder}/inner", settings(folder=str(folder), max_bytes=1024))


@pytest.mark.parametrize(
    "keywords",
    [
        {"allowed_media_domains": ["*.example.com"]},
        {"allowed_media_domains": ["https://example.com"]},
        {"allowed_media_domains": "example.com"},
        {"allowed_local_media_path": "/no/such/folder"},
        {"limit_mm_per_prompt": {"images": 1}},
        {"limit_mm_per_prompt": {"image": -1}},
        {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 256]}}},
        {"mm_processor_cache_gb": -1},
    ],
)
def test_bad_settings(keywords):
    with pytest.raises(SettingError, match=f"--{next(iter(keywords)).replace('_', '-')}"):
        MediaSettings.read(EngineArgs("m", **keywords))
