"""The parts of a result's `text`: tables, HTML, repeats, tracebacks, hints and the order of files."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from interpreter.common.clock import now
from interpreter.models import Command, ExecutionError, FileChange, Limits
from interpreter.sessions.results import changed_files, hints, text, tracebacks
from interpreter.sessions.results.folding import FoldedOutputs
from interpreter.sessions.results.outputs import stream_output
from interpreter.sessions.results.runs import RunFolder
from tests.sessions.test_results import display, render
from tests.support.strategies import cuts, split

PLOTLY = "application/vnd.plotly.v1+json"


def shown(*outputs, budget=16_000):
    folded = FoldedOutputs()
    for output in outputs:
        folded.add(output, 1)
    return render(folded, budget)


def of_html(markup, **data):
    return shown(display(text_html=markup, **data))


def out(written):
    return stream_output("stdout", written)


def err(written):
    return stream_output("stderr", written)


@pytest.mark.parametrize(
    ("markup", "rows"),
    [
        ("<tr><th>a<th>b<tr><td>1<td><tr><td>2", ["a | b", "1 | ", "2 | "]),
        ("<tr><td>x|y</td><td>1<br>2\n3</td></tr>", [" | ", r"x\|y | 1<br>2 3"]),
        (
            "<thead><tr><th><th colspan=2>v<tr><th><th>min<th>max<tr><th>k<th><th></thead>"
            "<tr><th rowspan=2>a<td>1<td>2<tr><td colspan=2>3",
            ["k | v / min | v / max", "a | 1 | 2", "a | 3 | "],
        ),
        ("<tr><th>a<tr><td><table><tr><td>1<td>2<tr><td>3</table>", ["a", "1 2<br>3"]),
        ("<tr><th>m<sup>2</sup><tr><td><a href='u'>&lt;b&gt;</a>", ["m^2", "[<b>](u)"]),
        ("<tr><th>a<th>b<tr><td colspan=999999999 rowspan=999999999>1", ["a | b", "1 | "]),
    ],
)
def test_a_table_keeps_its_rows_columns_and_empty_cells(markup, rows):
    head, rule, *body = of_html(f"<table>{markup}</table>").splitlines()
    assert [head, *body] == [f"| {row} |" for row in rows]
    assert re.fullmatch(r"(\| --- )+\|", rule)


@given(st.lists(st.lists(st.text("a|\n ", max_size=4), min_size=3, max_size=3), min_size=1, max_size=4))
def test_a_markdown_parser_finds_each_cell_in_its_place(rows):
    markup = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    tokens = MarkdownIt().enable("table").parse(of_html(f"<table>{markup}</table>"))
    cells = [token.content for token in tokens if token.type == "inline"][3:]
    assert cells == [" ".join(cell.split()) for row in rows for cell in row]


def test_a_table_too_large_to_convert_keeps_its_ends_and_its_size():
    markup = (
        "<table><tr><th>n</th></tr>" + "".join(f"<tr><td>{n}</td></tr>" for n in range(90_000)) + "</table>"
    )
    table = of_html(markup)
    assert table.startswith("| n |\n| --- |\n| 0 |\n")
    assert table.endswith("| 89999 |\n\n[The table has 90,000 rows]")
    assert of_html(markup, text_plain="the plain form") == "the plain form"


@pytest.mark.parametrize(
    ("data", "seen"),
    [
        (
            {"text_html": "<h1>T</h1><ol><li>a_b<li><a href=u>l</a></ol><svg>o</svg><pre> x\n  y</pre>"},
            "# T\n\n1. a_b\n2. [l](u)\n\n```\n x\n  y\n```",
        ),
        ({"text_html": "<p>a<svg><text>b</text></svg><!-- c --><script>d</script>e"}, "ae"),
        ({"text_html": "<table><tr><th></table>", "text_plain": "Empty DataFrame"}, "Empty DataFrame"),
        ({"text_html": "<b>diagram</b>", "text_plain": "Pipeline()"}, "Pipeline()"),
        ({"text_markdown": "*own*", "text_plain": "Report(n=1)"}, "*own*"),
        ({"text_latex": r"$\displaystyle x^{2}$", "text_plain": "x**2"}, "x**2"),
        (
            {"text_latex": r"$\displaystyle x^{2}$", "text_plain": " 2\nx ", "image_png": ""},
            r"$\displaystyle x^{2}$",
        ),
        ({"text_latex": r"$\frac{1}{2}$", "text_plain": "Half()"}, r"$\frac{1}{2}$"),
        ({"text_html": "<audio controls>no support</audio>"}, "[Audio, shown only in a notebook]"),
        (
            {PLOTLY: {"data": [{"type": "bar"}]}, "image_png": ""},
            "[Image (image/png): Plotly figure with 1 trace: bar]",
        ),
    ],
)
def test_the_form_that_reads_best_is_chosen(data, seen):
    assert shown(display(**data)) == seen


@pytest.mark.parametrize(
    ("data", "call"),
    [
        ({PLOTLY: {}}, "fig.write_html"),
        ({"application/vnd.vegalite.v6+json": {}, "text_plain": "alt.Chart(...)"}, "chart.save"),
        (
            {"text_html": "<div></div><script>vegaEmbed()</script>", "text_plain": "alt.Chart(...)"},
            "chart.save",
        ),
        ({"application/vnd.bokehjs_exec.v0+json": ""}, "bokeh.io.save"),
        ({"text_html": '<span>Trust this</span><iframe srcdoc="leaflet"></iframe>'}, "m.save"),
        ({"text_html": "<canvas></canvas><script>draw()</script>"}, ".html file"),
    ],
)
def test_advice_on_figures_that_need_a_browser_is_given_once(data, call):
    output = display() | {"data": {re.sub("^text_", "text/", kind): value for kind, value in data.items()}}
    twice = shown(output, output)
    assert (twice.count("needs a browser"), twice.count(call), twice.count("matplotlib")) == (2, 1, 1)


@pytest.mark.parametrize(
    "unit",
    ["<div>x", "<table><tr><td>x", "<ol><li>x", "x<a ", "x<![", "x&#" + "9" * 5000, "<td rowspan=99>x"],
)
def test_megabytes_of_bad_markup_are_cut(unit):
    assert 0 < len(of_html(unit * (2_000_000 // len(unit)))) <= 16_000


def test_the_cells_value_is_converted_however_many_displays_came_before():
    value = display(text_html="<b>last</b>") | {"output_type": "execute_result"}
    assert shown(*[display(text_html="<p>" + "word " * 10_000)] * 8, value).endswith("as text]\n**last**")


TAGS = [
    "table",
    "tr",
    "td colspan=3",
    "th rowspan=2",
    "thead",
    "caption",
    "ul",
    "li",
    "a href=x",
    "pre",
    "svg",
    "img",
]
pieces = st.sampled_from(
    [*(f"<{tag}>" for tag in TAGS), *(f"</{tag.split()[0]}>" for tag in TAGS), *"x<&|", "<!"]
)


@given(st.lists(pieces, max_size=25))
def test_any_markup_gives_some_text(markup):
    assert of_html("".join(markup) or "x")


def unfolded(folded):
    lines = []
    for line in folded.splitlines(keepends=True):
        if count := re.fullmatch(r"\[The (?:(\d+) )?lines? above came ([\d,]+) times in a row\]\n", line):
            lines += lines[-int(count[1] or 1) :] * (int(count[2].replace(",", "")) - 1)
        else:
            lines.append(line)
    return "".join(lines)


stretches = st.lists(
    st.builds(str.__mul__, st.text("ab\n", max_size=12), st.sampled_from([1, 9, 70, 9000])), max_size=4
)


@given(stretches, cuts)
def test_folding_runs_loses_nothing_and_ignores_how_the_text_is_split(stretches, sizes):
    whole = "".join(stretches)
    at_once, in_pieces = RunFolder(), RunFolder()
    folded = at_once.feed(whole) + at_once.unsettled()
    assert "".join(map(in_pieces.feed, split(whole, sizes))) + in_pieces.unsettled() == folded
    assert unfolded(folded) == whole


def test_blocks_in_a_row_are_counted_in_place():
    assert shown(out("start\n" + "step one\nstep two\n" * 50_000 + "end")) == (
        "start\nstep one\nstep two\n[The 2 lines above came 50,000 times in a row]\nend"
    )


@pytest.mark.parametrize(
    "honest",
    [
        [out("0 0 0 0 0 0 0 0 0 0 0 0 0 0 0\n" * 9)],
        [out("True\n" * 30)],
        [out("".join(f"row {n}\nthe same category again\n" for n in range(99)))],
        [out("".join(f"12:00:{n} WARNING disk at {n}%\n" for n in range(99)))],
        [err("".join(f"epoch {n} loss 0.{n}\n" for n in range(99)))],
        [err("a line on stderr\n"), out("1\n")] * 5,
    ],
)
def test_honest_data_stays_as_it_is(honest):
    assert shown(*honest) == "".join(output["text"] for output in honest)


@pytest.mark.parametrize("stream", [err, out])
def test_a_warning_between_answers_is_shown_once_with_its_source(stream):
    warning = "fit.py:3: ConvergenceWarning: it failed\n\nScale the data:\n    see the manual\n  fit(\n"
    outputs = [output for n in range(3000) for output in (stream(warning), out(f"{n}\n"))]
    answers = "".join(f"{n}\n" for n in range(3000))
    assert shown(*outputs) == f"{warning}{answers}[Left out 2,999 more of: ConvergenceWarning: it failed]"


def test_log_lines_that_differ_only_in_their_time_are_counted():
    lines = [err(f"2026-01-01 10:00:00,{n:03} ERROR no reply\n") for n in range(999)]
    assert shown(*lines).splitlines()[5:] == [
        "[Left out 994 more like: 2026-01-01 10:00:00,000 ERROR no reply]"
    ]


LINES = [
    "a.py:1: UserWarning: w\n",
    "  source()\n",
    "a warning for you\n",
    "x",
    "\n",
    "1\n" * 300,
    "2 3 4 5 " * 60,
]
writes = st.builds(stream_output, st.sampled_from(["stdout", "stderr"]), st.sampled_from(LINES))


@given(st.lists(writes, max_size=25))
def test_the_full_text_has_all_that_text_has(outputs):
    outputs = [output | {"name": "stdout"} for output in outputs]
    full = text.FullText()
    whole = "".join(map(full.add, outputs)) + full.end()
    assert shown(*outputs).rstrip("\n") == (whole or "[No output]").rstrip("\n")


def frame(place, line):
    return f"\x1b[32m{place}\x1b[39m\n      1 before()\n----> 2 {line}\n      3 after()\n"


HEADING = "KeyError                Traceback (most recent call last)"


def test_a_traceback_keeps_the_users_frames_the_innermost_and_each_message():
    library = frame("File /usr/lib/python3.13/lib.py:2, in get(self, key)", "raise KeyError(key)")
    entries = [
        *(
            "-" * 75,
            HEADING,
            library,
            "KeyError: 'inner'",
            "\nThe above exception was the direct cause:\n",
            HEADING,
        ),
        frame("File /opt/cellblock/hooks/streams.py:2, in write(text)", "ours()"),
        *[frame("Cell In[1], line 2, in f()", "f()")] * 900,
        frame("File /usr/lib/python3/dist-packages/IPython/core/magic.py:2, in call()", "theirs()"),
        *(frame("File ~/mine.py:2, in g()", "get(key)"), library, library, "KeyError: 'outer'"),
    ]
    assert tracebacks.describe(
        ExecutionError(ename="KeyError", evalue="'outer'", traceback=entries), 1000
    ) == (
        "KeyError: 'inner'\nThe above exception was the direct cause:\nTraceback (most recent call last):\n"
        "  Cell In[1], line 2, in f()\n    f()\n  [899 repeated frames]\n"
        "  File ~/mine.py:2, in g()\n    get(key)\n  [1 library frame]\n"
        "  File /usr/lib/python3.13/lib.py:2, in get\n    raise KeyError(key)\nKeyError: 'outer'"
    )


def test_a_long_message_does_not_push_out_the_failing_line():
    message = "start " + "x" * 99_999 + " end"
    entries = [HEADING, frame("Cell In[1], line 2", "fail()"), f"KeyError: {message}"]
    described = tracebacks.describe(ExecutionError(ename="KeyError", evalue=message, traceback=entries), 500)
    assert (
        "    fail()\nKeyError: start x" in described and described.endswith("x end") and len(described) <= 500
    )


def hints_for(script, printed, exit_code=1, **facts):
    command = Command(
        id="",
        session_id="",
        timeout_s=1,
        created_at=now(),
        argv=[script],
        stdout=printed,
        exit_code=exit_code,
    )
    defaults = {
        "image": "default",
        "limits": Limits(disk_mb=77),
        "can_install": False,
        "has_egress_note": False,
    }
    return hints.for_command(
        command, hints.Sandbox(packages=lambda: ["pillow", "PyYAML"], **defaults | facts)
    )


@pytest.mark.parametrize(
    ("printed", "facts", "hint"),
    [
        ("ModuleNotFoundError: No module named 'cv2'", {}, "has pillow. `%pip install` cannot work here"),
        ("ModuleNotFoundError: No module named 'cv2'", {}, "The `full` image has it."),
        (
            "ModuleNotFoundError: No module named 'fitz'",
            {"can_install": True},
            "image. `%pip install pymupdf` adds",
        ),
        ("ModuleNotFoundError: No module named 'nltk'", {}, "The package nltk is not in this image."),
        ("ModuleNotFoundError: No module named 'imutils'", {}, "The package imutils is not in this image."),
        ("ERROR: No matching distribution found for nltk", {}, "Nothing can be installed here"),
        ("ERROR: No matching distribution found for pillow==1", {}, "already has pillow"),
        ("sh: 1: sudo: not found", {}, "has no root"),
        ("sqlite3.OperationalError: database or disk is full", {}, "77 MB each (disk_mb)"),
        ("dd: error writing '/run/x': No space left on device", {}, "/run holds only 16 MB"),
        ("OSError: [Errno 101] Network is unreachable", {}, "no network of its own"),
        ("RuntimeError: can't start new thread", {}, "256 processes and threads (pids)"),
    ],
)
def test_a_hint_says_what_is_true_here(printed, facts, hint):
    [given_hint] = hints_for("./run", printed, **facts)
    assert hint in given_hint


@pytest.mark.parametrize(
    ("script", "printed", "options"),
    [
        ("python a.py", "ModuleNotFoundError: No module named 'utils'", {}),
        ("python a.py", "ModuleNotFoundError: No module named 'sklearn.cross_validation'", {}),
        ("v/bin/python a.py", "ModuleNotFoundError: No module named 'yaml'", {}),
        ("pip install nosuch", "ERROR: No matching distribution found for nosuch", {"can_install": True}),
        ("./a.sh", "bash: line 1: ./a.sh: Permission denied", {}),
        ("cat /tmp/x", "cat: /tmp/x: Permission denied", {}),
        ("find /", "find: '/root': Permission denied", {}),
        ("open('/in/a')", "FileNotFoundError: [Errno 2] No such file or directory: '/in/a'", {}),
        ("cat a", "cat: a: No such file or directory", {}),
        ("echo 'No space left on device'; false", "No space left on device", {}),
        ("tail log", "dd: error writing 'x': No space left on device", {"exit_code": 0}),
        ("curl x", "curl: (6) Could not resolve host: x", {"has_egress_note": True}),
    ],
)
def test_no_hint_is_given_where_the_sandbox_is_not_the_cause(script, printed, options):
    assert hints_for(script, printed, **options) == []


def test_files_are_ordered_by_what_a_user_wants():
    paths = [".env", ".git/HEAD", "a.log", *(f"c{n}.png" for n in range(3)), "env/bin/x", "env/pyvenv.cfg"]
    files = [FileChange(path=path, size=1, change="created") for path in [*paths, "make.py", "z/deck.pptx"]]
    own, others = changed_files.sort_out([FileChange(path="a.pdf", size=0, change="deleted"), *files])
    assert " ".join(file.path for file in own) == "z/deck.pptx c0.png make.py c1.png c2.png .env a.log a.pdf"
    assert others == {".git": 1, "env": 2}
    assert changed_files.describe(files).endswith("created a.log (1 bytes); 2 in env/; 1 in .git/")
