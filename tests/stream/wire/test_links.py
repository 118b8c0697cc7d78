"""`image_url`, against web servers that the tests start on loopback."""

import asyncio
import gzip
import threading
import time
from hashlib import sha256

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka_rig import Rig, WebServer, json_post, until
from pictures import encode
from PIL import Image

from memetag.local.process import claim_port
from memetag.models.errors import BadPost
from memetag.models.post import MAX_IMAGE_BYTES
from memetag.stream.settings import LinkSettings
from memetag.stream.wire.links import AllowList, Links
from memetag.stream.wire.records import History

LISTED = AllowList(
    LinkSettings(url_hosts="CDN.example, *.img.example store.example:9000").url_hosts
)
PATIENCE = 20
SIGNATURE = "?X-Sig=se%2fcret%3D~&b=%41+c"


@pytest.mark.parametrize(
    "url",
    [
        "https://cdn.example/a.png",
        "HTTP://user:pw@CDN.example:8080/a b/é",
        "https://eu.1.img.example",
        "http://store.example:9000/a",
    ],
)
def test_a_listed_host_is_allowed(url):
    assert LISTED.check(url).raw_host.lower().endswith(".example")


@pytest.mark.parametrize(
    ("url", "code"),
    [
        ("https://other.example/secret", "url_not_allowed"),
        ("https://cdn.example.other.example/secret", "url_not_allowed"),
        ("https://cdn.example:secret@other.example/", "url_not_allowed"),
        ("https://cdn.example\\@other.example/", None),
        ("https://other.example#.img.example", "url_not_allowed"),
        ("https://notimg.example/", "url_not_allowed"),
        ("https://store.example/", "url_not_allowed"),
        ("https://other.example%00.img.example/", "invalid_url"),
        ("https://cdn.example:secret/", "invalid_url"),
        ("ftp://cdn.example/secret", "invalid_url"),
        ("file:///secret", "invalid_url"),
        ("//cdn.example/secret", "invalid_url"),
    ],
)
def test_any_other_url_is_refused_unquoted(url, code):
    with pytest.raises(BadPost) as refusal:
        LISTED.check(url)
    assert code in (None, refusal.value.code)
    assert "secret" not in refusal.value.message


pieces = st.sampled_from(["http://", "cdn.example", "a.img.example", "x", *":/@[]#?\\%.09 \n"])


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.booleans(), st.lists(pieces | st.text(max_size=2), max_size=8).map("".join))
def test_any_text_is_refused_or_names_a_listed_host(redirected, text):
    base = LISTED.check("https://cdn.example/a") if redirected else None
    try:
        url = LISTED.check(text if redirected else f"https://{text}", base)
    except BadPost as refusal:
        assert refusal.message.isprintable()
    else:
        assert url.raw_host == "cdn.example" or url.raw_host.endswith(".img.example")
        assert all("!" <= c <= "~" for c in url.raw_path_qs)


def answer(request):
    path, _, query = request.path.partition("?")
    match path.strip("/").split("/"):
        case ["image", name]:
            request.reply(200, name.encode())
        case ["status", status]:
            request.reply(int(status))
        case ["redirect"]:
            request.reply(302, Location=query)
        case ["loop"]:
            request.reply(307, Location="loop")
        case ["hang"]:
            request.hang()
        case ["half"]:
            cut(request, noise("JPEG"), "closed")
        case ["large"]:
            request.reply(200, **{"Content-Length": str(MAX_IMAGE_BYTES + 1)})
        case ["bomb"]:
            bomb = gzip.compress(bytes(MAX_IMAGE_BYTES + 1), 1)
            request.reply(200, bomb, **{"Content-Encoding": "gzip"})
        case ["flaky", how] if request.server.paths.count(request.path) > 1:
            request.reply(200, how.encode())
        case ["flaky", "busy"]:
            request.reply(503)
        case ["flaky", "silent"]:
            request.hang()
        case ["flaky", how]:
            request.reply(200, b"part", **{"Content-Length": "100"})
            request.hang() if how == "stalled" else setattr(request, "close_connection", True)


@pytest.fixture(scope="module")
def web():
    with WebServer(answer) as server:
        yield server


@pytest.fixture(scope="module")
def shared(stack, stand_in, web):
    with Rig(stack, environment=stand_in) as rig:
        rig.idle_port = claim_port()
        rig.worker(url_hosts=f"{web.host},127.0.0.1:{rig.idle_port}", url_timeout=5).ready()
        yield rig
        assert "cret" not in rig.workers[0].log


def link(web, path, **fields):
    return json_post(image_url=f"http://{web.host}/{path}", **fields)


def test_a_link_is_fetched_as_written_and_shares_the_cache(shared, web):
    fetched = shared.judge(link(web, f"image/harm{SIGNATURE}"))
    assert (fetched["decision"], web.paths[-1]) == ("review", f"/image/harm{SIGNATURE}")
    posted = shared.judge(b"harm")
    assert (posted["sha256"], posted["cached"]) == (fetched["sha256"], True)
    assert shared.judge(link(web, "redirect?/image/a", overlay_text="words"))["text"] == "words"


def test_the_list_is_checked_before_connecting_and_on_each_redirect(shared, web):
    with WebServer(answer) as unlisted:
        for post in (link(unlisted, "image/a"), link(web, f"redirect?http://{unlisted.host}/")):
            assert shared.judge(post)["error"]["code"] == "url_not_allowed"
        assert unlisted.paths == []


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("status/403", "url_rejected"),
        ("loop", "url_rejected"),
        ("large", "too_large"),
        ("bomb", "too_large"),
    ],
)
def test_a_lasting_failure_is_an_error_that_hides_the_url(shared, web, path, code):
    verdict = shared.judge(link(web, path + SIGNATURE))
    assert verdict["error"]["code"] == code
    assert "cret" not in str(verdict) + str(shared.all_records("dead_letters")[-1].headers())


def test_passing_failures_are_retried_and_keep_their_source(shared, web):
    ids = ["busy", "silent", "cut", "stalled"]
    for id in ids:
        shared.post(id, link(web, f"flaky/{id}{SIGNATURE}"), timestamp=1000)
    for id, verdict in zip(ids, shared.wait(*ids), strict=True):
        assert (verdict["text"], verdict["source"]["topic"]) == (id, shared.topics["posts"])
        assert verdict["posted_at"] == "1970-01-01T00:00:01.000Z"


def test_an_outage_delays_its_posts_and_holds_back_no_others(shared):
    ids = [f"down-{n}" for n in range(300)]  # more than a host's connections and its line
    letters = len(shared.all_records("dead_letters"))
    retries = len(shared.all_records("retries"))
    for id in ids:
        shared.post(id, json_post(image_url=f"http://127.0.0.1:{shared.idle_port}/image/{id}"))
    until(lambda: len(shared.records("retries")) > retries + len(ids))
    source = shared.judge(b"meanwhile")["source"]
    until(lambda: shared.committed()[source["partition"]] > source["offset"])

    with WebServer(answer, shared.idle_port):
        assert [verdict["text"] for verdict in shared.wait(*ids)] == ids
    assert len(shared.all_records("dead_letters")) == letters


def test_a_drain_hands_downloads_on_and_retries_end_in_a_letter_that_can_be_replayed(
    rig, run_memetag
):
    with WebServer(lambda request: request.hang()) as web:
        first = rig.worker(url_hosts=web.host).ready()
        rig.post("link", link(web, "image/late"), partition=0)
        rig.post("after", b"after", partition=0)
        rig.wait("after")
        until(lambda: web.paths)
        assert first.process.stop() == 0
        assert rig.committed()[0] == 2

        web.answer = lambda request: request.reply(503)
        rig.worker(url_hosts=web.host, url_retry_seconds=0.1)
        (failed,) = rig.wait("link")
        assert failed["error"]["code"] == "url_unavailable"

        web.answer = answer
        assert run_memetag("dead-letters", "replay", *rig.flags()).returncode == 0
        until(lambda: rig.wait("link")[0]["decision"] == "allow")
        assert rig.wait("link")[0]["source"] == failed["source"]


def test_connections_to_a_host_are_capped():
    lock, now, most = threading.Lock(), 0, 0

    def slowly(request):
        nonlocal now, most
        with lock:
            now += 1
            most = max(most, now)
        time.sleep(0.05)
        with lock:
            now -= 1
        request.reply(200, b"image")

    async def main(host):
        links = Links(LinkSettings(url_hosts=host, url_connections=4))

        async def download(n):
            history = History(topic="posts", partition=0, offset=n, failures=n % 2)
            return await links.download(f"http://{host}/", history, lambda _: asyncio.sleep(0))

        assert await asyncio.gather(*map(download, range(20))) == [(b"image", False)] * 20
        await links.aclose()

    with WebServer(slowly) as web:
        asyncio.run(main(web.host))
    assert 1 < most <= 4


def noise(format, **options):
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    return encode(Image.fromarray(pixels), format, **options)


def cut(request, body, how):
    half = body[: len(body) // 2]
    request.close_connection = True
    if how == "closed":
        request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n" + half)
    elif how == "understated":
        request.reply(200, half)
    elif how == "overrun":
        request.reply(200, body, **{"Content-Length": str(len(half))})
    else:
        request.reply(200, half, **{"Content-Length": str(len(body))})


def test_an_image_that_is_stored_cut_short_is_judged_at_the_third_try(shared, web):
    verdict = shared.judge(link(web, "half"))
    assert (verdict["decision"], verdict["unexamined"]) == ("review", ["cut_short"])
    assert web.paths.count("/half") == 3


def test_a_download_cut_short_is_tried_again_and_never_allowed(rig):
    photo, ways = noise("JPEG"), ("closed", "understated", "overstated", "overrun")

    def answer(request):
        _, when, how = request.path.split("/")
        if when == "once" and request.server.paths.count(request.path) > 1:
            request.reply(200, photo)
        else:
            cut(request, photo, how)

    with WebServer(answer) as web:
        rig.worker(url_hosts=web.host, url_retry_seconds=0.1).ready()
        ids = [f"{when}/{how}" for when in ("once", "always") for how in ways]
        for id in ids:
            rig.post(id, link(web, id))
        verdicts = rig.wait(*ids)
    for verdict in verdicts[:4]:
        assert (verdict["decision"], verdict["sha256"]) == ("allow", sha256(photo).hexdigest())
    for verdict in verdicts[4:7]:
        assert (verdict["decision"], verdict["unexamined"]) == ("review", ["cut_short"])
    assert verdicts[7]["reasons"] in (["unexamined"], ["url_unavailable"])  # by how it is split
    assert rig.judge(photo[: len(photo) // 2])["unexamined"] == []  # posted so, it is all there is


@pytest.mark.parametrize("fault", ["silent", "stalled"])
def test_bad_links_hold_back_no_post_and_no_other_hosts_retry(rig, web, fault):
    """The bad links never time out here, so whatever waits for them waits for good."""

    def badly(request):
        if fault == "stalled":
            request.reply(200, b"part", **{"Content-Length": "100"})
        request.hang()

    with WebServer(badly) as bad:
        rig.worker(url_hosts=f"{web.host},{bad.host}", url_timeout=3600).ready()
        for n in range(1500):
            rig.post(str(n), link(bad, str(n)), partition=0)
        rig.post("raw", b"raw", partition=0)
        rig.wait("raw", seconds=PATIENCE)
        until(lambda: len(rig.records("retries")) >= 1500, PATIENCE)
        rig.post("flaky", link(web, f"flaky/busy?{fault}"), partition=0)
        assert rig.wait("flaky", seconds=PATIENCE)[0]["decision"] == "allow"
