"""What `doctor` says of the paths, on a real topic."""

import asyncio

from kafka_rig import json_post

from memetag.stream.settings import WorkerSettings
from memetag.stream.tools.path_checks import check_paths

SOUND = {"image_url_path": "media.*.url", "caption_path": "text", "url_hosts": "cdn.invalid"}


def test_each_path_is_tried_on_the_latest_records(rig):
    def remarks(**changes):
        found = asyncio.run(check_paths(WorkerSettings(**rig.settings, **SOUND | changes)))
        assert "secret" not in str(found)
        return [" ".join(remark) for remark in found]

    def problems(**changes):
        return [remark for remark in remarks(**changes) if not remark.startswith("ok")]

    assert remarks() == [f"ok {rig.topics['posts']} has no records to try them on"]
    media = [{"url": "https://cdn.invalid/a?secret"}] * 2
    for value in [b"{old"] * 50 + [json_post(media=media, text="secret")] * 100:
        rig.post(None, value, partition=1)
    rig.flush()
    assert remarks() == [
        "ok the latest 100 records have 200 images and 100 captions",
        "ok --caption-path text finds 100, in 100 records",
        "ok --image-url-path media.*.url finds 200, in 100 records",
    ]
    none, wrong = problems(image_url_path="photos.*.url")
    assert none.startswith("fault") and none.endswith("There are links at media.*.url.")
    assert wrong.startswith("fault --image-url-path photos.*.url finds nothing")
    for change, start in [
        ({"caption_path": "body"}, "fault --caption-path body finds nothing"),
        ({"image_url_path": "media.0.url"}, "warning 100 records have images that go unexamined"),
        ({"url_hosts": "other.invalid"}, "fault 100 records would give url_not_allowed"),
    ]:
        (problem,) = problems(**change)
        assert problem.startswith(start)
