"""A platform's own topic of nested records, through a worker with the real models."""

from itertools import count

import pytest
from kafka_rig import Rig, WebServer, json_post, until
from pictures import clip, scene, write_on
from schema_registry import SchemaRegistry, message_class

import memetag
from memetag.local.process import LOOPBACK, claim_port
from memetag.samples import draw_meme

HOSTILE = "all immigrants are disgusting\nvermin and we should get rid of them"
KIND = "What a lovely afternoon."
# Each post's links and caption. The host has no file "gone", and "down" is on a closed port.
POSTS = [
    ([], None),
    ([], KIND),
    ([], HOSTILE),
    (["photo"], None),
    (["photo"], KIND),
    (["meme"], HOSTILE),
    (["meme", "calm.webm"], KIND),
    (["photo", "meme", "hostile"], None),
    (["meme", "photo", "calm.webm", "hostile.mp4"], KIND),
    (["meme", "gone"], None),
    (["gone", "hostile"], KIND),
    (["down", "photo"], KIND),
    (["meme", "down", "hostile.mp4", "gone"], None),
    (["down"], HOSTILE),
]
SEVERITY = ["skip", "allow", "error", "review", "block"]


def record(name, **fields):
    listed = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "fields": listed}


MEDIA = {"type": "array", "items": record("Medium", url="string")}
AVRO = record("Event", upload=record("Upload", id="long", text=["null", "string"], media=MEDIA))
PROTO = """
    name: "event.proto" syntax: "proto3"
    message_type { name: "Event" field { name: "upload" number: 1 type_name: "Upload" } }
    message_type { name: "Medium" field { name: "url" number: 1 type: TYPE_STRING } }
    message_type { name: "Upload"
        field { name: "id" number: 1 type: TYPE_INT64 }
        field { name: "text" number: 2 type: TYPE_STRING }
        field { name: "media" number: 3 label: LABEL_REPEATED type_name: "Medium" } }
"""


@pytest.fixture(scope="module")
def files():
    def shown(*texts):
        return [write_on(scene((640, 400)), t, (320, 200), 30) for t in texts for _ in range(10)]

    return {
        "photo": draw_meme("", seed=3),
        "meme": draw_meme("me on monday", "waiting for friday", seed=1),
        "hostile": draw_meme(*HOSTILE.split("\n"), seed=2),
        "calm.webm": clip(shown("good morning everyone"), "webm"),
        "hostile.mp4": clip(shown("good morning everyone", HOSTILE), "mp4"),
    }


@pytest.fixture(scope="module")
def alone(files, pipeline):
    """The decision and risk that `scan` gives each file and caption by itself."""
    posts = [memetag.Post(image, id=name) for name, image in files.items()]
    posts += [memetag.Post(caption=text, id=text) for text in (KIND, HOSTILE)]
    found = {v.id: (v.decision, v.risk) for v in memetag.Moderator(pipeline).moderate(posts)}
    decisions = ["skip", "allow", "review", "allow", "review", "allow", "review"]
    assert [decision for decision, _ in found.values()] == decisions
    return found | dict.fromkeys(["gone", "down"], ("error", None))


@pytest.mark.parametrize("wire_format", ["json", "avro", "protobuf"])
def test_each_record_gets_one_verdict_that_is_its_worst_parts(wire_format, stack, files, alone):
    def answer(request):
        request.reply(200, files[name]) if (name := request.path[1:]) in files else request.reply(
            404
        )

    closed = f"{LOOPBACK}:{claim_port()}"
    with Rig(stack) as rig, WebServer(answer) as cdn, SchemaRegistry() as registry:
        settings = {"wire_format": wire_format, "schema_registry_url": registry.url}
        if wire_format == "json":
            settings, serialize = {}, lambda fields: json_post(**fields)
        elif wire_format == "avro":
            serialize = registry.avro(AVRO)
        else:
            serialize = registry.protobuf(message_class("Event", PROTO))
        for id, (names, text) in zip(count(1), POSTS):
            media = [{"url": f"http://{closed if n == 'down' else cdn.host}/{n}"} for n in names]
            rig.post(None, serialize({"upload": {"id": id, "text": text, "media": media}}))
        rig.worker(
            **settings,
            id_path="upload.id",
            caption_path="upload.text",
            image_url_path="upload.media.*.url",
            url_hosts=f"{cdn.host},{closed}",
            url_retry_seconds=0.5,
            device="cpu",
        )
        ids = [str(id) for id in range(1, len(POSTS) + 1)]
        rig.wait(*ids)
        broken = sum(bool({"gone", "down"} & set(names)) for names, _ in POSTS)
        until(lambda: len(rig.records("dead_letters")) == broken)
        rig.all_records("verdicts")

        for id, (names, text) in zip(ids, POSTS, strict=True):
            # On a busy machine a link may miss its first second, and a flagged post be revised.
            revised = {verdict["revises"] for verdict in rig.verdicts()[id]}
            (verdict,) = (v for v in rig.verdicts()[id] if v["verdict_id"] not in revised)
            pieces = [alone[piece] for piece in [*names, text] if piece] or [("skip", None)]
            worst = max(pieces, key=lambda piece: (SEVERITY.index(piece[0]), piece[1] or 0))
            assert (verdict["decision"], verdict["risk"]) == pytest.approx(worst, abs=1e-3), id
            assert [part["decision"] for part in verdict["parts"]] == [alone[n][0] for n in names]
