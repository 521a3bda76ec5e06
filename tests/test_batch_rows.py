"""Files of prompts, as spreadsheets and editors save them."""

import contextlib
import csv
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demo_pipeline import OptionError
from demo_pipeline.cli.batch import make_parser
from demo_pipeline.cli.batch.backlog import Backlog
from demo_pipeline.cli.batch.rows import BadRow, Row, read_rows

CLEAN = 'prompt,seed,size,negative_prompt\na red circle,7,64x96,blue\n"un carré, bleu",,,\n'
EXPECTED = [(1, "a red circle", "blue", 7, 64, 96), (2, "un carré, bleu", None, 101, None, None)]
JSON_LINES = (
    '{"Prompt": "a red circle", "seed": "7", "width": 64.0, "height": 96, "negative prompt": "blue"}\r\n\r\n'
    '{"prompt": "un carr\\u00e9, bleu", "seed": null}'
)


def stream(path, *flags):
    return read_rows(make_parser().parse_args([str(path), "--seed", "100", *flags]))


@pytest.fixture
def read(tmp_path):
    def run(name, content, *flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(stream(tmp_path / name, *flags))

    return run


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("BOM.CSV", "\ufeff" + CLEAN),
        ("crlf.csv", CLEAN.replace("\n", "\r\n")),
        ("cr.csv", CLEAN.replace("\n", "\r")),
        ("blank.csv", "\n" + CLEAN.replace("\n", "\n\n,,,\n \n")),
        ("title.csv", "My pictures,,,\n\n" + CLEAN),
        ("trailing.csv", CLEAN.replace("\n", ",\n")),
        ("joined.csv", CLEAN + CLEAN.splitlines()[0]),
        ("semicolons.csv", "sep=;\nPROMPT;Seed;Size;Negative Prompt\na red circle;7,0;64 X 96;blue\nun carré, bleu"),
        ("tabs.tsv", "negative\twidth\theight\tseed\tprompt\nblue\t64\t96\t7\ta red circle\n\t\t\t\tun carré, bleu\n"),
        ("spaced.csv", '"prompt", "seed", size, negative-prompt\n a red circle , 7, 64x96, "blue"\n"un carré, bleu"'),
        ("lines.jsonl", "\ufeff" + JSON_LINES),
    ],
)
def test_every_form_gives_the_same_rows(read, name, content):
    assert [row[1:] for row in read(name, content)] == EXPECTED


@pytest.mark.parametrize(("name", "header"), [("a.txt", ""), ("a.csv", "Prompt\r\n")])
def test_with_one_column_delimiters_are_text(read, name, header):
    rows = read(name, f'\ufeff{header}red, 5; "big"\r\n\r\n# blue\r\n', "--width", "64", "--negative-prompt", "dull")
    assert [row[2:6] for row in rows] == [('red, 5; "big"', "dull", 100, 64), ("# blue", "dull", 101, 64)]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_named_and_never_guessed(read, encoding):
    assert [row[1:] for row in read("a.csv", CLEAN.encode(encoding), "--encoding", encoding)] == EXPECTED
    assert all("--encoding" in row.reason for row in read("a.txt", "carré\nthé".encode(encoding)))


@pytest.mark.parametrize(
    ("suffix", "bad", "reason"),
    [
        *[("csv", f"b,{seed}", "seed must be") for seed in ("x", "-1", "1.5", "1.000", "1.23E+11", "9" * 5000)],
        *[("csv", f"b,,{size}", "must be") for size in ("0", "100", "64x", "64x99999", "large")],
        ("csv", ",5", "no prompt"),
        ("csv", "b,1,64,more", "more cells"),
        ("csv", '"b,1', "quotes do not pair up"),
        ("jsonl", '{"prompt": "b"', "not valid JSON"),
        ("jsonl", '["b"]', "not a JSON object"),
        ("jsonl", '{"text": "b"}', "no prompt"),
        ("jsonl", '{"prompt": ["b"]}', "must be text"),
        ("jsonl", '{"prompt": "\\ud800"}', "not valid text"),
        ("jsonl", '{"prompt": "b", "seed": true}', "seed must be"),
        ("jsonl", '{"prompt": "b", "width": NaN}', "width must be"),
        ("jsonl", '{"prompt": "b", "size": 64, "width": 32}', "as well as"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_named_by_its_line_and_the_rest_go_on(read, suffix, bad, reason):
    before, after = {
        "csv": ('prompt,seed,size\n"a\na"\n', 'c\n"d"\n'),
        "jsonl": ('\n{"prompt": "a\\na"}\n\n', '{"prompt": "c"}\n{"prompt": "d"}\n'),
    }[suffix]
    first, refused, *rest = read(f"a.{suffix}", f"{before}{bad}\n{after}")
    assert isinstance(refused, BadRow)
    assert refused.line == 4
    assert reason in refused.reason
    assert [(row.line, row.prompt, row.seed) for row in (first, *rest)] == [
        (2, "a\na", 100),
        (5, "c", 102),
        (6, "d", 103),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a red circle,1\n", "no header names a prompt column"),
        ("a.csv", "prompt,Prompt\na,b\n", "'prompt' is given twice"),
        ("a.csv", CLEAN.encode("utf-16"), "--encoding"),
        ("a.xlsx", "PK", "must be one of .txt"),
    ],
)
def test_a_bad_file_names_the_cause(read, name, content, message):
    with pytest.raises(OptionError, match=message):
        read(name, content)


def test_an_unknown_column_gets_one_warning(read, caplog):
    assert len(read("a.csv", "prompt,sead\na,1\nb,2\n")) == 2
    assert caplog.text.count("'sead' is ignored") == 1


PROMPTS = st.text(st.characters(exclude_characters="\0\r", exclude_categories=["Cs"])).map(str.strip).filter(bool)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(prompts=st.lists(PROMPTS, max_size=4), delimiter=st.sampled_from(",;\t"))
def test_any_prompt_survives_a_spreadsheet(tmp_path_factory, prompts, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "seed"), *((prompt, 1) for prompt in prompts)])
    assert [row.prompt for row in stream(path)] == prompts


def test_batches_are_full_and_of_one_shape():
    with contextlib.closing(Backlog()) as backlog:
        for number in range(1, 15):
            backlog.add(Row(number, number, "a", "dull" if number == 14 else None, 0, 64 if number % 2 else None, 64))
        batches = [[row.number for row in batch] for batch in backlog.batches(3)]
    assert batches == [[1, 3, 5], [7, 9, 11], [13], [14], [2, 4, 6], [8, 10, 12]]


def test_memory_does_not_grow_with_the_rows(tmp_path):
    def peak(count):
        (tmp_path / "a.csv").write_text("prompt,size\n" + "".join(f"ring {n},{8 + n % 5 * 8}\n" for n in range(count)))
        rows = stream(tmp_path / "a.csv")
        tracemalloc.start()
        with contextlib.closing(Backlog()) as backlog:
            for row in rows:
                backlog.add(row)
            assert sum(map(len, backlog.batches(4))) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(10_000) < peak(500) + 200_000
