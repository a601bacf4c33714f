import json
import resource

from hypothesis import given
from hypothesis import strategies as st

from mlassay.storage.files import GrowingFile, without_torn_item

EMPTY = '{"note":"unfinished","items":[]}'


@given(st.lists(st.lists(st.text("]}\n,é", max_size=3), max_size=2), max_size=3))
def test_a_write_that_stops_at_any_byte_loses_only_its_own_item(tmp_path_factory, items):
    path = tmp_path_factory.getbasetemp() / "growing.json"
    file = GrowingFile(path, EMPTY)
    for count, item in enumerate(items):
        before = path.read_bytes()
        file.add(json.dumps(item, ensure_ascii=False))
        after = path.read_bytes()
        assert json.loads(after)["items"] == items[: count + 1]
        for written in range(len(before) - 2, len(after)):
            torn = without_torn_item(after[:written] + before[written:])
            assert json.loads(torn)["items"] in (items[:count], items[: count + 1])


def test_an_item_that_finds_no_room_leaves_the_file_whole(tmp_path):
    file = GrowingFile(path := tmp_path / "a.json", EMPTY)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        for item in (1, "x" * 100, 2):
            file.add(json.dumps(item))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert json.loads(path.read_text())["items"] == [1, 2]
