"""No secret reaches an output of the plugin, and nothing else is removed. Every secret here is made up."""

import base64
import html
import json
import re
import shlex
import time
from urllib.parse import quote
from xml.etree import ElementTree

import pytest

from pytest_gpudebug import cli
from pytest_gpudebug.redaction import Redactor
from pytest_gpudebug.secret_patterns import is_secret_setting

# The plugin of huggingface_hub masks its own tokens, which would hide a leak.
FAST_START = ("-pno:asyncio", "-pno:hypothesispytest", "-pno:cacheprovider", "-pno:huggingface_hub")
NO_TRIALS = ("--gpudebug=auto", "--gpudebug-budget=0.001", *FAST_START)
CONFTEST = """
    import os, pytest

    def pytest_addoption(parser):
        for name in "db-pass header openai pat connection api-token ini-secret added-password".split():
            parser.addoption(f"--{name}")

    @pytest.fixture
    def service(monkeypatch):
        monkeypatch.setenv("SERVICE_API_KEY", "fixture" + "FAKE" + str(os.getpid()) + "x")
"""
SUITE = """
    import os, pytest

    os.environ["MODULE_SECRET"] = "module" + "FAKE" + "value"
    LATE_VALUE = "late" + "FAKE" + "value"

    @pytest.mark.parametrize("url", [os.environ["DATABASE_URL"], os.environ["MODULE_SECRET"]])
    def test_passing(url): pass

    @pytest.mark.parametrize("argument", [os.environ["HF_TOKEN"]])
    def test_failing(argument, service, gpudebug, pytestconfig):
        print("printed" + " by the test", os.environ["SERVICE_API_KEY"], pytestconfig.option, LATE_VALUE)
        gpudebug.attach(argument, repr({name: os.environ[name] for name in ("HF_TOKEN", "SERVICE_API_KEY")}))
        gpudebug.attach("data.bin", b"\\0" + argument.encode())
        settings = {"database": {"password": "nested" + "FAKE" + "value1"}}
        print("login failed for", settings["database"]["password"])
        assert argument + "/" + os.environ["DATABASE_URL"] == "line 1"

    @pytest.mark.parametrize("argument", [LATE_VALUE])
    def test_kept(argument, gpudebug):
        gpudebug.attach("early.txt", argument)
        gpudebug.keep()

    def test_sets_late_secret(monkeypatch):
        monkeypatch.setenv("LATE_TOKEN", LATE_VALUE)
"""
SECRET_OPTIONS = (
    "--db-pass=FAKEoptionPASS",
    "--header=Authorization: Bearer FAKEbearerVALUE",
    "--openai=sk-proj-FAKEopenaiVALUE1234",
    "--pat=github_pat_FAKEpatVALUE1234",
    "--connection=user=ci password=FAKElibpqPASS",
    "--api-token",
    "FAKEnamedTOKEN",
)
VARIABLES = {
    "HF_TOKEN": "hf_FAKEenvTOKEN1234567890",
    "DATABASE_URL": "postgres://ci:FAKEurlPASSWORD@db.invalid/test",
    "PYTEST_ADDOPTS": "--added-password FAKEaddedVALUE",
    "USE_TOKEN": "1",
    "GITHUB_STEP_SUMMARY": "step.md",
    "GITHUB_ACTIONS": "true",
}
# The source of the suite spells it between quotes.
LEAK = re.compile(r'(?<!")FAKE|7890\'')


def run_command(capsys, *arguments):
    capsys.readouterr()
    return cli.main(list(map(str, arguments))), "".join(capsys.readouterr())


@pytest.fixture(scope="module", params=[["--tb=no"], ["-n1", "--showlocals"]], ids=["serial", "xdist"])
def secret_run(new_project, request):
    project = new_project()
    project.write("pytest.ini", "[pytest]\ngpudebug_budget = 1500\naddopts = --ini-secret=FAKEiniVALUE")
    project.write("conftest.py", CONFTEST)
    project.write("test_a.py", SUITE)
    reports = "--junitxml=out.xml", "--html=out.html"
    run = project.run("--gpudebug=auto", *FAST_START, *reports, *SECRET_OPTIONS, *request.param, **VARIABLES)
    assert run.outcomes == {"passed": 4, "failed": 1}
    return project, run, "--tb=no" in request.param


def test_no_file_has_a_secret_in_its_name_or_content(secret_run):
    project, run, _ = secret_run
    paths = [project.path / "step.md", *run.folder.rglob("*")]
    texts = {path: path.read_text(errors="replace").replace('\\"', '"') for path in paths if path.is_file()}
    assert [(path.name, match[0]) for path, text in texts.items() for match in LEAK.finditer(text)] == []
    assert [path for path in paths if "FAKE" in str(path)] == []
    artifacts = {run.folder / artifact for entry in run.record["tests"] for artifact in entry["artifacts"]}
    assert artifacts == set(run.folder.glob("tests/*/*"))
    assert {"failure.txt", "trial-01.txt", "redacted-.txt", "data.bin", "early.txt"} < {path.name for path in artifacts}


def test_only_the_plugins_terminal_lines_are_redacted(secret_run):
    output = secret_run[1].output
    section = re.search(r"=+ gpudebug =+\n(.*?)\n=+ short", output, re.DOTALL)[1]
    own_lines = [*section.splitlines(), *re.findall(r"^(?:gpudebug:|  again:|  evidence:).*", output, re.MULTILINE)]
    assert "::error " in section
    assert "gpudebug: diagnosing 1/1 test_a.py::test_failing[[redacted#0]]" in output
    assert list(filter(LEAK.search, own_lines)) == []
    assert "FAILED test_a.py::test_failing[hf_FAKEenvTOKEN1234567890]" in output


def test_junit_and_pytest_html_get_the_redacted_diagnosis(secret_run):
    project = secret_run[0]
    root = ElementTree.parse(project.path / "out.xml")
    diagnosis = root.find(".//failure").text.partition("gpudebug: ")[2]
    properties = [str(element.attrib) for element in root.iter("property")]
    blob = json.loads(html.unescape(re.search(r'data-jsonblob="(.*?)"', project.read("out.html"))[1]))
    [row] = blob["tests"][f"test_a.py::test_failing[{VARIABLES['HF_TOKEN']}]"]
    for text in (diagnosis, row["log"].partition("\n\n")[0], "".join(properties)):
        assert "not_compiler" in text
        assert not LEAK.search(text)


def test_rerun_command_keeps_every_option(secret_run):
    assert shlex.split(secret_run[1]["test_failing[[redacted#0]]"]["rerun"]) == [
        "PYTEST_ADDOPTS=$PYTEST_ADDOPTS",
        "pytest",
        "test_a.py::test_failing[$HF_TOKEN]",
        *FAST_START,
        "--db-pass=[redacted]",
        "--header=Authorization: Bearer [redacted]",
        "--openai=[redacted]",
        "--pat=[redacted]",
        "--connection=user=ci password=[redacted]",
        "--api-token",
        "[redacted]",
        *["--showlocals"] * (not secret_run[2]),
        "--gpudebug=bisect",
    ]


def test_recheck_does_not_run_a_command_with_a_placeholder(secret_run, capsys):
    status, output = run_command(capsys, "recheck", secret_run[1].folder, "test_a.py::test_failing[[redacted#0]]")
    assert (status, "was not run: its command has a redacted secret in --db-pass=[redacted]" in output) == (125, True)


def test_trial_log_follows_the_traceback_style(secret_run):
    _, run, hides_tracebacks = secret_run
    log = run.evidence("test_failing[[redacted#0]]", "trial-01.txt").read_text()
    expected_texts = "printed by the test [redacted]", "AssertionError", "argument = '[redacted]'"
    assert [text in log for text in expected_texts] == [not hides_tracebacks] * 3
    assert ("[output omitted: pytest ran with --tb=no]" in log) == hides_tracebacks


@pytest.mark.parametrize(("style", "shows_source"), [("short", True), ("line", False)])
def test_trial_log_has_no_arguments_or_hidden_output(project, style, shows_source):
    project.write(
        "test_a.py",
        """
        import pytest
        @pytest.fixture
        def value(): return "argument" + " value"
        def test_a(value):
            print("captured" + " output")
            raise KeyError("message")  # source
        """,
    )
    run = project.run("--gpudebug=auto", *FAST_START, f"--tb={style}", "--show-capture=no")
    log = run.evidence("test_a", "trial-01.txt").read_text()
    texts = "KeyError: 'message'", "# source", "argument value", "captured output"
    assert [text in log for text in texts] == [True, shows_source, False, False]


def test_recheck_keeps_ordinary_options_and_resolves_variables(project, capsys, monkeypatch):
    project.write(
        "conftest.py",
        """
        def pytest_addoption(parser):
            for name in ("--max-tokens", "--tokenizer", "--pad-token-id", "--api-token", "-E"): parser.addoption(name)
        """,
    )
    project.write(
        "test_a.py",
        """
        import os
        def test_a(pytestconfig):
            option = pytestconfig.option
            values = option.max_tokens, option.tokenizer, option.pad_token_id, option.E, len(option.api_token or "")
            assert (*values, os.environ.get("TORCHINDUCTOR_AUTOHEURISTIC_USE")) != ("4096", "bpe", "0", "ci", 12, "mm")
        """,
    )
    variables = {"TORCHINDUCTOR_AUTOHEURISTIC_USE": "mm", "PYTEST_ADDOPTS": "--tokenizer=bpe -q"}
    options = "--max-tokens=4096", "--pad-token-id=0", "-E", "ci", "--api-token=FAKE it's $X"
    run = project.run(*NO_TRIALS, *options, CI_TOKEN="FAKE it's $X", **variables)
    assert '--api-token="$CI_TOKEN"' in run["test_a"]["rerun"]
    monkeypatch.chdir(project.path)
    status, output = run_command(capsys, "recheck", run.folder, "test_a.py::test_a")
    assert (status, "needs the environment variable CI_TOKEN, which is not set" in output) == (125, True)
    assert project.shell(f"gpudebug recheck {run.folder} test_a.py::test_a", CI_TOKEN="FAKE it's $X").status == 1


def test_ids_that_differ_only_in_a_secret_match_across_selections_and_rotations(project, capsys):
    project.write(
        "test_a.py",
        """
        import os, pytest
        URLS = [f"db://ci:{name}{os.environ['SUFFIX']}@host" for name in ("first", "second")]
        @pytest.mark.parametrize("url", URLS)
        def test_a(url): assert url == URLS[0], url
        """,
    )
    nodeids = [f"test_a.py::test_a[db://ci:[redacted#{index}]@host]" for index in range(2)]
    old = project.run(*NO_TRIALS, "--gpudebug-dir=old", report="old", SUFFIX="FAKE1")
    assert old.record["results"] == dict(zip(nodeids, ("passed", "failed"), strict=True))
    new = project.run(*NO_TRIALS, "-k", "second", "--gpudebug-baseline=old", SUFFIX="FAKE2")
    assert (new.record["baseline"]["unchanged"], new.record["baseline"]["is_regression"]) == (nodeids[1:], False)
    # Both are hashes, which would differ if the password were part of their input.
    assert [new.record["tests"][0][key] for key in ("group", "evidence")] == [
        old.record["tests"][0][key] for key in ("group", "evidence")
    ]
    assert run_command(capsys, "merge", old.folder, new.folder, "-o", project.path / "all")[0] == 0
    assert json.loads(project.read("all/report.json"))["results"] == old.record["results"]


def test_commands_redact_the_report_of_an_earlier_release(tmp_path, capsys):
    results = {f"test_a.py::test_a[db://ci:FAKE{index}@host]": "failed" for index in range(2)}
    record = {"tool": "pytest-gpudebug", "version": 1, "tests": [], "results": results}
    (tmp_path / "old").mkdir()
    (tmp_path / "old/report.json").write_text(json.dumps(record))
    outputs = [
        run_command(capsys, "show", tmp_path / "old")[1],
        run_command(capsys, "diff", tmp_path / "old", tmp_path / "old", "--json")[1],
    ]
    run_command(capsys, "merge", tmp_path / "old", "-o", tmp_path / "merged")
    outputs.append((tmp_path / "merged/report.json").read_text())
    assert [(output.count("db://ci:[redacted]@host"), "FAKE" in output) for output in outputs] == [(2, False)] * 3


def test_secret_names_are_whole_words():
    secret_names = "HF_TOKEN --db-pass --api-token apiKey PGPASSWORD MYSQL_PWD SECRET_KEY_BASE GH_TOKEN_2 STRIPE_KEY"
    ordinary_names = """--max-tokens --tokenizer TORCHINDUCTOR_AUTOHEURISTIC_USE --pad-token-id --eos-token PWD --author
        TOKENIZERS_PARALLELISM HF_TOKEN_PATH SSH_AUTH_SOCK --cache-key --keyword --passes --post-grad-pass --bypass"""
    assert [name for name in secret_names.split() if not is_secret_setting(name, "FAKEvalue123")] == []
    assert [name for name in ordinary_names.split() if is_secret_setting(name, "FAKEvalue123")] == []
    ordinary_settings = {"USE_TOKEN": "1", "--auth": "true", "--token-dropout": "0.1", "--model-key": "resnet50"}
    assert [name for name, value in ordinary_settings.items() if is_secret_setting(name, value)] == []


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("redis://:{}@cache:6379/0", "p@ssword"),
        ("s3://user:{}@bucket/a", "pass/word"),
        ("git+https://{}@example.invalid/a.git", "0123456789abcdef0123"),
        ("GET /model?revision=main&access_token={}&page=2", "abcdef"),
        ("GET /model?X-Amz-Signature={}", "00ff00ff"),
        ("Server=db;Password={};Port=1", "swordfish"),
        ("{{'Authorization': 'Token {}'}}", "abcdef"),
        ('{{\\"client_secret\\": \\"{}\\"}}', "two words"),
        ("X-Api-Key: {}\n", "FAKE0123"),
        ("['login', '--api-token', '{}']", "abcdef"),
        ("sent Bearer {} twice", "FAKE.value-1"),
        ("\\n{}.", "ghp_" + "FAKE1" * 7),
        ("id {}", "AKIA" + "FAKE" * 4),
        ("assert '{}' == ''", "hf_FAKEenv...4567890"),
        ("cookie {}", "eyJGQUtF.eyJGQUtF.RkFLRQ"),
        ("-----BEGIN RSA PRIVATE KEY-----{}-----END RSA PRIVATE KEY-----", "\nE   RkFLRUZBS0VGQUtF\nE   RkE=\n"),
        ("-----BEGIN PRIVATE KEY-----{} was cut", "\\nRkFLRUZBS0VGQUtF"),
    ],
)
def test_unknown_secret_is_recognized_by_context_or_format(template, secret):
    expected = template.format("[redacted]")
    assert [Redactor().redact_text(text) for text in (template.format(secret), expected)] == [expected] * 2


def test_known_value_is_redacted_when_escaped_encoded_or_truncated():
    value, redactor = "Zq7'\"\\ é/&<Xk29Lm4Pw8Rt5Vb3Nc6", Redactor()
    redactor.add_secrets([value])
    encodings = (repr, ascii, json.dumps, quote, shlex.quote, html.escape, lambda text: json.dumps(repr(text)))
    texts = [encode(value) for encode in encodings]
    texts += [repr(value.encode()), base64.b64encode(value.encode()).decode()]
    texts += [f"'{value[:5]}...{value[-2:]}'", f"'...{value[-6:]}'", value[-19:-2]]
    assert {redactor.redact_text(text).strip("b'\"=.") for text in texts} == {"[redacted]"}


def test_ordinary_text_is_unchanged():
    redactor = Redactor()
    redactor.add_secrets(["1", "true", "42", "test", "postgres", "test-secret-value", "sesame", "123456"])
    text = """test_postgres.py:42: true, 1 test... test-secret sesames 0.123456 1234567
        token = tokens[0]; next_token = logits2; pad_token="<pad>"; sorted(key=len); {"token": "hello"}
        login(password=args.password, token=token); password: str; "password=" + value + "x"
        invalid password: too short
        hf_hub_download hf_BertForQuestionAnswering hf_GPT2_large task-0123456789abcdef0123456789
        https://example.invalid:8080/a@b ssh://git@example.invalid f"db://{user}:{password}@host" max_tokens=4096"""
    assert redactor.redact_text(text) == text
    assert json.loads(redactor.redact_file("a.json", b'{"count": 123456, "text": "123456"}')) == {
        "count": 123456,
        "text": "[redacted]",
    }


def test_redaction_time_is_linear():
    redactor = Redactor()
    redactor.add_secrets(["a" * 50 + "b"])
    start_time = time.process_time()
    for unit in ("a", "://a:", "token=", 'password="a ', "eyJ", "sk-", "-----BEGIN PRIVATE KEY-----", "a...", "\\"):
        redactor.redact_text(unit * (100_000 // len(unit)))
    # A quadratic search takes minutes.
    assert time.process_time() - start_time < 5
