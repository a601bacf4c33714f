import io
import os
import select
import threading

from mlassay.process.progress import Progress


def test_a_long_stage_shows_what_it_is_doing_and_for_how_long():
    reader, writer = os.pipe()
    progress = Progress(os.fdopen(writer, "w"), interval=0.1)
    progress.begin("unet [cpu]", "compile")
    assert select.select([reader], [], [], 30)[0]
    progress.end()
    assert os.read(reader, 100).decode().startswith("\nunet [cpu]: compile, ")


def test_no_thread_outlives_what_it_reports():
    before = set(threading.enumerate())
    progress = Progress(io.StringIO())
    for activity in ("compile", "run"):
        progress.begin("unet [cpu]", activity)
    progress.end()
    started = set(threading.enumerate()) - before
    for thread in started:
        thread.join(30)
    assert not any(thread.is_alive() for thread in started)
