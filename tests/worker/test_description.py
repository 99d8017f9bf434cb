"""What a bot says about itself to the server."""

from matchyard.client.connection import Remote
from matchyard.protos import dialect
from matchyard.worker.session.description import Describer
from matchyard.worker.session.host_properties import host_properties
from matchyard.worker.settings import Settings


def test_served_images_are_reported_even_when_a_property_replaces_their_names(tmp_path):
    images = {"image_folders": {"docker://a": tmp_path}, "image_wrappers": {"*": "env", "docker://a": "env"}}
    settings = Settings(remote=Remote(), id="b", work_dir=tmp_path, properties=[("container-image", "other")], **images)
    worker = Describer(settings, host_properties(settings), "none").describe({}, "").worker
    assert [entry.value for entry in worker.devices[0].properties if entry.key == "container-image"] == ["other"]
    assert [config.value for config in worker.configs if config.key == dialect.SERVED_IMAGE] == ["docker://a", "*"]
