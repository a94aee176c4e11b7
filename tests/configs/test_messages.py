import os
import subprocess
import sys

from normstack.configs.messages import say

WRITER = """
import sys
from normstack.configs.messages import say_aside
print(flush=True)
sys.stdin.read()
for _ in range(20):
    say_aside("\\n".join(f"{sys.argv[1]} {number} {'é' * 40}" for number in range(500)))
"""


def test_long_messages_of_several_processes_keep_their_lines_in_one_pipe():
    shared, into_shared = os.pipe()
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": into_shared}
    writers = [subprocess.Popen([sys.executable, "-uXutf8", "-c", WRITER, name], **options) for name in "abc"]
    os.close(into_shared)
    for writer in writers:
        with writer.stdout as ready:
            ready.readline()
    for writer in writers:
        writer.stdin.close()
    with os.fdopen(shared, encoding="utf-8") as log:
        lines = log.read().splitlines()
    for name, writer in zip("abc", writers, strict=True):
        assert writer.wait() == 0
        expected = [f"{name} {number} {'é' * 40}" for number in range(500)] * 20
        assert [line for line in lines if line.startswith(name)] == expected


def test_blank_lines_and_a_line_longer_than_a_pipes_limit_are_kept(capsys):
    message = f"first\n\n{'x' * 10_000}\nlast\n"
    say(message)
    assert capsys.readouterr().out == message + "\n"
