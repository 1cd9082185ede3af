import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import structlog

from envserver import ConfigError, DataConfig, Row, tasks_from_rows
from envserver.workers.config import RolloutConfig
from envserver.workers.data import arrow, text
from envserver.workers.running.environment import Environment

PAIRS = [("Café, or\n“tea”?", "007"), ("Ten cubed?", "1,000")]
OBJECTS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
CSV = 'question,answer\n"Café, or\n“tea”?",007\nTen cubed?,"1,000"\n'
TSV = 'question\tanswer\n"Café, or\n“tea”?"\t007\nTen cubed?\t1,000\n'


def load(path, **options):
    config = DataConfig.parse({"data": str(path), **options})
    return tasks_from_rows(config, lambda row: (row.text("question"), row.text("answer")), ("question", "answer"))


def save(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=100)
    elif path.suffix == ".csv":
        path.write_text("question,answer\n" + "".join(f"{row['question']},{row['answer']}\n" for row in rows))
    else:
        path.write_text(json.dumps(rows, indent=1) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return path


def numbered(count):
    return [{"question": f"question {number} " + "x" * 50, "answer": str(number)} for number in range(count)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def all_is_large(monkeypatch):
    monkeypatch.setattr(text, "SMALL", 0)
    monkeypatch.setattr(arrow, "SMALL", 0)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), *(("\ufeff", f"utf-{n}") for n in (8, "16-le", "16-be"))]
)
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", "\n" + JSONL.replace("\n", "\n \n").replace("question", " Question")),
        ("a.jsonl", json.dumps(OBJECTS)),
        ("a.jsonl", f"```json\n// exported\n{JSONL}```"),
        ("a.json", f"```json\n# exported\n{json.dumps(OBJECTS)}\n```"),
        ("a.csv", f"```csv\n{CSV}```\n"),
        ("a.json", JSONL),
        ("a.json", json.dumps(OBJECTS).replace("}", ",}")),
        ("a.jsonl", JSONL.replace("}", ", },")),
        ("a.json", json.dumps(OBJECTS, indent=2, ensure_ascii=False)),
        ("a.csv", CSV),
        ("a.csv", CSV.rstrip()),
        ("a.csv", "Quiz, with an answer,,\n\n" + CSV.replace("007\n", "007,,\n,,\n\n")),
        ("a.csv", CSV.replace("question,answer", '" QUESTION ", Answer')),
        ("a.csv", CSV.replace("007\n", "007\nquestion,answer\n")),
        ("a.csv", "sep=;\n" + TSV.replace("\t", ";")),
        ("a.csv", ',question,answer\n0,"Café, or\n“tea”?",007\n1,Ten cubed?,"1,000"\n'),
        ("a.tsv", TSV),
        ("a.txt", TSV),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, mark, encoding, newline):
    (tmp_path / name).write_bytes((mark + content.replace("\n", newline)).encode(encoding))
    assert load(tmp_path / name) == PAIRS


def test_numbers_become_plain_text(tmp_path):
    rows = [{"question": "q", "answer": answer} for answer in (0, 1e-7, 10**30)]
    assert [answer for _, answer in load(save(tmp_path / "a.jsonl", rows))] == ["0", "0.0000001", "1" + "0" * 30]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"question": "cut', "a.jsonl, line 4: this is not a whole JSON object"),
        ("a.jsonl", JSONL + "[1]", "a.jsonl, line 3: a row is a JSON object"),
        ("a.jsonl", JSONL + '{"question": "q"}', "line 3: there is no column 'answer'; the columns are: 'question'"),
        ("a.jsonl", JSONL + '{"question": "q", "answer": null}', "line 3: column 'answer' is empty"),
        ("a.jsonl", JSONL + '{"question": "q", "answer": NaN}', "line 3: column 'answer' is empty"),
        ("a.jsonl", JSONL + '{"question": "q", "answer": [1, 2]}', "line 3: column 'answer' holds [1, 2], not text"),
        ("a.jsonl", JSONL + '{"question": "q", "Answer": 1, "ANSWER": 2}', "line 3: the columns 'Answer' and 'ANSWER'"),
        ("a.jsonl", "\n", "a.jsonl has no rows"),
        ("a.json", '[\n{"question": "q",\n"answer" 1}]', "a.json, line 3: this is not valid JSON"),
        ("a.json", '[\n{"question": "q", "answer": 1}', "line 2: this is not valid JSON: the array is never closed"),
        ("a.csv", CSV + "Ten cubed?,1,000\n", "a.csv, line 5: this row has 3 cells and the header has 2"),
        ("a.csv", CSV + '"Never closed,1\nq,2\n', "a.csv, line 5: a quoted cell is not closed"),
        ("a.csv", CSV + "No answer\n", "a.csv, line 5: column 'answer' is empty"),
        (
            "a.csv",
            "Title\nquestion;gold\nq;1",
            "line 2: there is no column 'answer'; the columns are: 'question', 'gold'",
        ),
        ("a.csv", "question,answer,Answer\nq,1,2\n", "two columns called 'answer'"),
        ("a.csv", CSV.encode("cp1252"), "a.csv, line 2: this is not UTF-8 text"),
        ("a.csv", ",,\n", "a.csv has no rows"),
        ("a.parquet", CSV, "a.parquet as Parquet"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "is a Git LFS pointer"),
        ("a.xlsx", "PK", "save it as one of .jsonl"),
    ],
)
def test_a_bad_file_is_refused_with_the_line_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ConfigError) as error:
        load(tmp_path / name)
    assert message in str(error.value)
    assert "\n" not in str(error.value)


def test_a_few_bad_rows_are_left_out_with_a_warning_and_many_are_refused(tmp_path):
    rows = numbered(100)
    rows[3]["answer"] = rows[50]["answer"] = ""
    with structlog.testing.capture_logs() as logs:
        tasks = load(save(tmp_path / "a.jsonl", rows))
    assert [answer for _, answer in tasks] == [row["answer"] for row in rows if row["answer"]]
    [warning] = logs
    assert warning["event"] == "2 of 100 rows are left out" and "line 51: column 'answer' is" in warning["first"][1]
    with pytest.raises(ConfigError, match=r"line 4: column 'answer' is empty \(12 of 110 rows are bad\)"):
        load(save(tmp_path / "b.jsonl", rows + [rows[3]] * 10))


def test_a_dotted_name_reaches_into_objects_lists_and_json_text():
    row = Row({"a": {"B c": [{"d": 1}]}, "text": '{"e": ["x"]}', "f.g": 2})
    assert (row["a.b_c.0.d"], row.text("text.e"), row["f.g"]) == (1, "x", 2)
    assert not any(name in row for name in ("a.x", "a.b_c.1", "text.e.0.y", "x.y", "."))


def test_wrong_paths_and_hub_options_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="there is no file at"):
        load("data/missing.jsonl")
    with pytest.raises(ConfigError, match="is a folder"):
        load(tmp_path)
    with pytest.raises(ConfigError, match=r"--taskset\.split is for hub data sets"):
        load(save(tmp_path / "a.jsonl", OBJECTS), split="test")


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
def test_an_id_is_the_same_row_whatever_the_limit(tmp_path, suffix, all_is_large, cache):
    path = save(tmp_path / f"a{suffix}", numbered(2500))
    expected = [(row["question"], row["answer"]) for row in numbered(2500)]
    for limit in (0, 5, 1500, 9999):
        assert list(load(path, limit=limit)) == expected[:limit]
    assert not cache.exists()
    with ThreadPoolExecutor(3) as workers:
        for tasks in workers.map(load, [path] * 3):
            assert not isinstance(tasks, list)
            assert (list(tasks), tasks[-1], tasks[3:5]) == (expected, expected[-1], expected[3:5])
    assert len(list(cache.rglob("*.arrow"))) == (suffix == ".parquet")


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv"])
def test_nothing_past_the_limit_is_read(tmp_path, suffix):
    path = save(tmp_path / f"a{suffix}", numbered(5))
    with path.open("ab") as file:
        file.write(b'\n"\xff{')
    assert len(load(path, limit=5)) == 5


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_workers_agree_only_when_every_row_does(tmp_path, suffix, all_is_large):
    def fingerprint(path):
        config = RolloutConfig.parse({"tasksets": {"t": {"name": "dataset", "data": str(path)}}})
        return Environment("t", config.tasksets["t"], config).info.fingerprint

    rows = numbered(320)
    first = save(tmp_path / f"a{suffix}", rows)
    assert fingerprint(first) == fingerprint(shutil.copy(first, tmp_path / f"copy{suffix}"))
    rows[7]["answer"] = "8"
    assert fingerprint(first) != fingerprint(save(tmp_path / f"b{suffix}", rows))


def test_a_large_file_that_changes_never_gives_another_task(tmp_path, all_is_large):
    path = save(tmp_path / "a.jsonl", numbered(3))
    edited, replaced = load(path), load(shutil.copy(path, tmp_path / "b.jsonl"))
    path.write_text(path.read_text().replace('"1"', '"2"'))
    with pytest.raises(ConfigError, match="line 2: the file has changed"):
        edited[1]
    path.replace(tmp_path / "b.jsonl")
    assert replaced[1][1] == "1"


def test_a_text_file_loads_no_heavy_library(tmp_path):
    path = save(tmp_path / "a.jsonl", numbered(3))
    program = (
        "import sys; from envserver.tasksets.gsm8k import GSM8K, GSM8KConfig;"
        "print(len(GSM8K(GSM8KConfig(data=sys.argv[1])).load_tasks()), {'datasets', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True) == "3 set()\n"
