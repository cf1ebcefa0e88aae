import random
import shlex
import subprocess

import pytest

from cosmos25 import InputError
from cosmos25.cli.argument_files import argument_file_text, expand_argument_files, read_argument_file, split_words


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# a comment\n--output_dir runs/exp#2 # it's mine", ["--output_dir", "runs/exp#2"]),
        (r"prompts\new.txt \\server\share 'C:\my clips'", [r"prompts\new.txt", r"\\server\share", r"C:\my clips"]),
        (r'"D:\new clips\take" C:\runs\ --seed 1', [r"D:\new clips\take", "C:\\runs\\", "--seed", "1"]),
        ("--a 1 \\\n  --b 2\\ \n--c \\ # why\n3 \\", ["--a", "1", "--b", "2", "--c", "3"]),
        (r"""my\ clips "{\"a\": 1}" it\'s '' a"b c"d""", ["my clips", '{"a": 1}', "it's", "", "ab cd"]),
        ("~/a --b=~/'b c' '~/d' e~ ~", ["/home/me/a", "--b=/home/me/b c", "~/d", "e~", "/home/me"]),
    ],
    ids=range(6),
)
def test_words(text, words, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert split_words(text) == words


def test_only_a_file_is_expanded_and_a_missing_one_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "run.args").write_text("--seed 1\n--prompt 'one\n")
    with pytest.raises(InputError, match="No closing quotation for the ' in line 2"):
        expand_argument_files(["@~/run.args"])
    (tmp_path / "run.args").write_text("--seed 1")
    assert expand_argument_files(["@~/run.args", "@home", "@"]) == ["--seed", "1", "@home", "@"]
    with pytest.raises(InputError, match="gone.args is missing"):
        expand_argument_files(["@gone.args"])


def test_any_words_are_read_back_as_they_were_written(tmp_path):
    rng = random.Random(0)
    pieces = [*"a ~#$@=-'\"\\\n\r\t\0\x1a\x1b\xa0\ufeff\u2028\udc80é球🙂", "--", "$'", "\\n", "BM", "+AOk-", "~{"]
    for _ in range(500):
        words = ["".join(rng.choices(pieces, k=rng.randint(0, 6))) for _ in range(rng.randint(1, 4))]
        (tmp_path / "run.args").write_text(argument_file_text(words), encoding="utf-8")
        assert read_argument_file(tmp_path / "run.args") == words


def test_a_shell_reads_the_written_words_alike():
    words = ["--prompt", "it's #1,\r\nsaid \\ $HOME", "--lr", "1e-5", "~", "", "a 'b'"]
    text = argument_file_text(words)
    assert text.splitlines()[1] == "--lr 1e-5 " + shlex.join(words[4:])
    printed = subprocess.run(["bash", "-c", "printf '%s\\0' " + text.replace("\n", " ")], capture_output=True).stdout
    assert printed.decode().split("\0")[:-1] == words
