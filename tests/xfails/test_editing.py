import json
import re

import pyjson5
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlassay.xfails.editing import add_entries, remove_entries

TEXT = """\
{
    // Known failures.
    "fails": [
        "a", // see the bug
        // About c.
        "c",
        "e"
    ],
    "other": ["x",   "y"]
}
"""


def test_an_entry_is_added_in_order_and_comments_keep_their_places():
    expected = TEXT.replace("bug\n", 'bug\n        "b",\n').replace('"e"', '"e",\n        "f"')
    assert add_entries(TEXT, "fails", ["f", "b"]) == expected


def test_removing_the_last_entry_keeps_plain_json_plain():
    assert remove_entries(TEXT, "fails", {2}) == TEXT.replace('"c",\n        "e"', '"c"')


def test_a_removed_entrys_comment_stays():
    assert remove_entries(TEXT, "fails", {0}) == TEXT.replace('"a", ', "")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_missing_list_is_created_in_the_files_style(newline):
    added = add_entries(TEXT.replace("\n", newline), "new", ["n"])
    expected = TEXT.replace('"y"]', '"y"],\n    "new": [\n        "n"\n    ]')
    assert added == expected.replace("\n", newline)


def test_a_list_on_one_line_stays_on_one_line():
    assert add_entries('{"l": ["b", "d"]}', "l", ["a", "c", "e"]) == json.dumps({"l": [*"abcde"]})
    assert remove_entries('{"l": ["a", "b", "c"]}', "l", {0, 2}) == '{"l": ["b"]}'


names = st.text('ab/"\\,]é', min_size=1, max_size=3)
entries = st.one_of(names, st.fixed_dictionaries({"case": names, "reason": names}))
gaps = st.sampled_from(["", " ", "\n  ", "\r\n\t", ' // c, "]\n  ', " /* c ] */ "])


@st.composite
def documents(draw):
    values = draw(st.lists(entries, max_size=4))
    body = ",".join(draw(gaps) + json.dumps(value) + draw(gaps) for value in values)
    body += draw(st.sampled_from(["", ","] if values else [""])) + draw(gaps)
    return f"{{{draw(gaps)}before: 1, 'l': [{body}],{draw(gaps)}after: ['l']}}", values


def comments(text):
    return re.findall(r'// c, "\]|/\* c \] \*/', text)


@given(documents(), st.data())
def test_removal_changes_only_the_entries(document, data):
    text, values = document
    gone = {index for index in range(len(values)) if data.draw(st.booleans())}
    edited = remove_entries(text, "l", gone)
    kept = [value for index, value in enumerate(values) if index not in gone]
    assert pyjson5.decode(edited) == {"before": 1, "l": kept, "after": ["l"]}
    assert comments(edited) == comments(text)


@given(documents(), st.lists(st.sampled_from(["0", "aa0", "z"]), min_size=1, unique=True))
def test_addition_keeps_every_entry_in_its_order(document, new):
    text, values = document
    edited = add_entries(text, "l", new)
    listed = pyjson5.decode(edited)["l"]
    assert [value for value in listed if value not in new] == values
    assert len(listed) == len(values) + len(new)
    assert comments(edited) == comments(text)


@given(st.lists(names, max_size=4), st.lists(names, max_size=3), st.sampled_from([None, 2]))
def test_plain_json_stays_plain_json(old, new, indent):
    text = remove_entries(json.dumps({"l": old}, indent=indent), "l", set(range(1, len(old), 2)))
    text = add_entries(text, "l", new)
    assert sorted(json.loads(text)["l"]) == sorted(old[::2] + new)
