import stat

from engines.process import output
from engines.process.output import Output


def printed(folder, text):
    (source := folder / "printed").write_text(text)
    result = Output(folder / "logs" / "engine.log")
    result.drain(source.open("rb"))
    return result


def test_the_log_rotates_and_is_private(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "LOG_BYTES", 2)
    log = Output(tmp_path / "engine.log")
    for letter in b"abcdefg":
        log.write(bytes([letter]))
    files = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert files == {"engine.log": "g", "engine.log.1": "ef", "engine.log.2": "cd"}
    assert stat.S_IMODE(log.log_file.stat().st_mode) == 0o600


def test_a_log_that_cannot_be_written_is_reported_once_for_each_gap(tmp_path, caplog):
    log = Output(tmp_path / "engine.log")
    for gaps in (1, 2):
        log.log_file.unlink(missing_ok=True)
        log.log_file.mkdir()
        log.write(b"lost\n")
        log.write(b"lost too\n")
        log.log_file.rmdir()
        log.write(b"kept\n")
        assert log.log_file.read_text() == "kept\n"
        assert len(caplog.messages) == gaps
    assert f"Cannot write {log.log_file}: Is a directory" in caplog.text
    assert "lost too" in log.text()


def test_memory_is_bounded_even_by_one_endless_line(tmp_path):
    assert len(printed(tmp_path, "x" * 3 * output.RECENT_BYTES).text()) == output.RECENT_BYTES


def test_vllms_cause_is_the_root_of_its_tracebacks(tmp_path):
    core = "\x1b[36m(EngineCore pid=7)\x1b[0m ERROR 12-25 06:00:00 [core.py:1] "
    log = f"""{core}Traceback (most recent call last):
{core}  File "core.py", line 1, in run
{core}    raise ValueError(
{core}ValueError: No available memory for the cache blocks.
(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above.
"""
    assert printed(tmp_path, log).cause() == "ValueError: No available memory for the cache blocks."


def test_llama_servers_cause_is_its_first_errors(tmp_path):
    log = """0.00.090.000 I srv    load_model: loading model 'x.gguf'
0.00.091.000 E llama_model_load: unknown model architecture: 'new'
0.00.092.000 I srv    operator(): cleaning up before exit...
0.00.093.000 E main: exiting due to model loading error
"""
    assert printed(tmp_path, log).cause() == "llama_model_load: unknown model architecture: 'new'"


def test_once_it_serves_only_signs_of_trouble_are_kept(tmp_path):
    log = printed(tmp_path, "loading the model\nupdate_slots: all slots are idle\n")
    log.begin_serving()
    log.write(b"a secret\nin a secret: CUDA error: out of memory \xff\nValueError: secret\n")

    start, notice, *rest = log.log_file.read_text().splitlines()
    assert start == "loading the model" and "GEARSHIFT_REDACT=off" in notice
    assert rest == ["CUDA error, out of memory", "ValueError"]
    assert log.cause() == "CUDA error, out of memory | ValueError"
