import os
import select

from mlassay.process.progress import Progress


def test_a_long_stage_shows_what_it_is_doing_and_for_how_long():
    reader, writer = os.pipe()
    progress = Progress(os.fdopen(writer, "w"), interval=0.1)
    progress.begin("unet [cpu]", "compile")
    assert select.select([reader], [], [], 30)[0]
    progress.end()
    assert os.read(reader, 100).decode().startswith("\nunet [cpu]: compile, ")
