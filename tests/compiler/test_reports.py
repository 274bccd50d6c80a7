"""What a refusal shows: every independent error, related places, and edits that mend it."""

import re

import pytest
from support.tools import ROOT, refused, specialize

import cancho_gpu as cg
from cancho_gpu.cli.explain import sections
from cancho_gpu.diagnostics.render import as_json


def program(*lines):
    head = (
        "algo k dyn n\nin x: f32[4, 4] in h: f16[4, 4] in at: i32[4] out y: f32[4, 4] out z: f32[n]"
    )
    return "\n".join([head + " {", *lines, "}", "schedule k for nvidia-ada { threads 32 }"])


def errors(text):
    try:
        specialize(text)
    except cg.Refusal as refusal:
        return refusal.errors
    return ()


def mended(text, error):
    starts = [0, *(found.end() for found in re.finditer("\n", text))]
    edits = [
        (
            starts[e["line"] - 1] + e["column"] - 1,
            starts[e["end_line"] - 1] + e["end_column"] - 1,
            e["replacement"],
        )
        for e in as_json(error)["fix"]["edits"]
    ]
    for start, end, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    return text


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            ["store load h -> y", "drop load x[9, 0 ; 1, 4]", "drop nothing"],
            ["type", "bounds", "unbound"],
        ),
        (["let a = load", "  [", "stor a -> y", "drop a a"], [None, "syntax", None, "syntax"]),
        (["let a = load x + load h", "let b = exp a", "store b + load h -> y"], ["type"]),
        (["grid i over m", "store load x[i, 0 ; 1, 4] -> y[i, 0]"], ["unbound"]),
        (["pick e under 4 from nowhere[0]", "drop load x[e, 0 ; 1, 4]"], ["unbound"]),
        (["let a = load x", "drop a", "drop a", "drop a"], [None, None, "use-after-move"]),
        (["let a = load x", "store &a + typo -> y"], [None, "unbound"]),
        (["drop typo", "drop typo"], ["unbound"]),
        (["let a = load x", "let b = load h"], ["leak", "leak"]),
        (
            ["grid i over 2", "drop load x[9, 0 ; 1, 4]", "store load x -> y"],
            [None, "bounds", "race"],
        ),
    ],
)
def test_independent_errors_are_all_shown_and_their_echoes_are_not(lines, expected):
    found = [(error.line - 3, error.rule) for error in errors(program(*lines))]
    assert found == [(at, rule) for at, rule in enumerate(expected) if rule]


def test_a_run_stops_after_twenty_errors():
    found = errors(program(*["store load h -> y"] * 50))
    assert len(found) == 20
    assert "stopped after 20 errors" in str(found[0])


@pytest.mark.parametrize(
    "lines",
    [
        ["stroe load x -> y"],
        ["store load x -> y # a comment"],
        ["store load x \u2212 1 -> y"],
        ["let total = load x", "store totl -> y"],
        ["store x -> y"],
        ["store maxx(load x, 1) -> y"],
        ["store load x + load h -> y"],
        ["store load h -> y"],
        ["store 3 -> y[0, 0]"],
        ["grid i over n / 8"],
        ["let a = load x"],
        ["let a = load x", "store &a * &a -> y"],
        ["let a = load x  // squared", "store a * a -> y  // here"],
        ["let a = load x store a - rowmax a -> y"],
        ["let a = load x", "for i in 0 .. 2 {", "  store a * 2 -> y", "}"],
        ["store load x[1, 0 ; 4, 4] -> y"],
        ["store zeros f32[4] -> z[0]"],
        ["grid i over 4", "pick e under 4 from at[i]", "store load x[i, 0 ; 1, 4] -> y[e, 0]"],
    ],
)
def test_a_suggested_edit_mends_the_program(lines):
    (error,) = errors(text := program(*lines))
    assert errors(mended(text, error)) == ()


def test_marks_line_up_under_tabs_and_wide_characters():
    text = "algo k\n\tin 長: f32[1]\n{\n\tlet 長 = load 長 drop 長\n\tdrop 長\n}"
    assert str(refused("use-after-move", cg.parse(text, "k.chx").specialize)).splitlines()[:10] == [
        "error[use-after-move]: `長` is used after it was moved",
        " --> k.chx:5:7",
        "  |",
        "4 |     let 長 = load 長 drop 長",
        "  |         --                -- moved here",
        "  |         |",
        "  |         made here",
        "5 |     drop 長",
        "  |          ^^ used again here",
        "  = help: a statement always moves its tile, so give it a copy, such as `&長 * 1`",
    ]


def test_a_report_is_short_and_has_no_control_codes():
    (error,) = errors(program("drop load x " * 2000 + "drop typo // \x1b[2J"))
    assert len(str(error)) < 1000
    assert "\x1b" not in str(error)


def test_every_rule_that_is_raised_is_explained():
    raised = r'(?:Refusal\(|Error\()\s*"([a-z-]+)",'
    files = [*ROOT.glob("python/**/*.py"), *ROOT.glob("csrc/**/*.*")]
    rules = {rule for path in files for rule in re.findall(raised, path.read_text())}
    assert len(rules) > 25
    assert rules - sections().keys() == set()
    assert [
        rule for rule, text in sections().items() if not re.search("(?s)Wrong.*Right", text)
    ] == ["internal"]
