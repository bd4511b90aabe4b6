"""Runs every lesson, compares its prose with its output, and tries right and wrong answers to its exercise.

support/course.py has what each lesson claims, and the wrong answers.
"""

import re
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output

from support import needs_glibc
from support.course import CLAIMS, WRONG_ANSWERS, above
from support.kernel import environment_in, execute

FOLDER = Path(__file__).parent.parent / "notebooks"
LESSONS = sorted(path.stem for path in FOLDER.glob("*.ipynb"))
# "One", "first" and "second" are left out, since they are seldom counts.
COUNTS = "two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
WORDS = {word: value for value, word in enumerate(COUNTS.split(), start=2)}
WORDS |= {"twenty": 20, "thirty": 30, "forty": 40, "fifty": 50, "hundred": 100, "thousand": 1000}
WORDS |= {"million": 10**6, "half": 0.5, "twice": 2, "third": 3, "fourth": 4, "fifth": 5, "tenth": 10}
UNITS = {"": 1, "B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
NUMBER = rf"(?<![\w.,])(?:\d+(?:,\d{{3}})*(?:\.\d+)?|(?i:{'|'.join(WORDS)})s?\b)(?: ?(?:[KMG]i)?B\b)?"


def read(lesson):
    return nbformat.read(FOLDER / f"{lesson}.ipynb", 4)


def tagged(cells, tag):
    return [cell for cell in cells if tag in cell.metadata.get("tags", [])]


def output_of(cell):
    texts = (each.get("text") or each.get("data", {}).get("text/plain", "") for each in cell.outputs)
    return " ".join(" ".join(texts).split())


def prose_of(cell):
    """A markdown cell without its blocks of code, the targets of its links and the lesson's own number."""
    return " ".join(re.sub(r"```.*?```|(?<=\])\(\S*\)|^# \d+\.", "", cell.source, flags=re.S).split())


def regex(pattern):
    return re.escape(pattern).replace(r"\{\}", f"({NUMBER})").replace(r"\ \.\.\.\ ", ".*?")


def value_of(number):
    """The value, and whether it is a size. So "8.0 MiB" equals "8 MiB", and "five" equals "5"."""
    digits, unit = re.fullmatch(r"(.*?) ?((?:[KMG]i)?B|)", number).groups()
    word = digits.lower().removesuffix("s")
    return (WORDS[word] if word in WORDS else float(digits.replace(",", ""))) * UNITS[unit], bool(unit)


def places_of(phrase, cells):
    """Where the prose has this phrase, as (index of the cell, match)."""
    prose = ((at, prose_of(cell)) for at, cell in enumerate(cells) if cell.cell_type == "markdown")
    return [(at, match) for at, text in prose for match in re.finditer(regex(phrase), text)]


def unchecked_numbers(cells, claims):
    found = (place for phrase in claims for place in places_of(phrase, cells))
    checked = {(at, match.start(n + 1)) for at, match in found for n in range(len(match.groups()))}
    return [
        match.string[max(0, match.start() - 30) : match.end() + 30]
        for at, match in places_of("{}", cells)
        if (at, match.start()) not in checked
    ]


def false_claims(cells, claims):
    """A message for each claim that its cell does not bear out."""
    for phrase, evidence in claims.items():
        for at, said in places_of(phrase, cells):
            near = cells[at:] if evidence.offset > 0 else reversed(cells[:at])
            cell = [each for each in near if each.cell_type == "code"][abs(evidence.offset) - 1]
            text = cell.source if evidence.in_code else output_of(cell)
            for pattern in evidence.patterns:
                shown = re.search(regex(pattern), text)
                if not shown or not agree(said, shown):
                    yield f"The lesson says {said[0]!r}. Look for {pattern!r} in: {text}"


def agree(said, shown):
    for in_prose, in_cell in zip(said.groups(), shown.groups(), strict=True):
        (stated, is_size), (actual, is_size_too) = value_of(in_prose), value_of(in_cell)
        is_true = actual > stated if f"more than {in_prose}" in said[0] else actual == stated
        if not is_true or is_size != is_size_too:
            return False
    return True


def edited(code, replacements):
    for old, new in replacements.items():
        assert old in code
        code = code.replace(old, new)
    return code


@needs_glibc
@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson(lesson, tmp_path):
    notebook = read(lesson)
    cells = list(notebook.cells)
    (exercise,), (check,), (printed,) = (tagged(cells, tag) for tag in ("exercise", "check", "solution"))
    solution = printed.source.split("```python\n")[1].partition("```")[0]
    expected = []

    def attempt(code, verdict):
        expected.append((new_code_cell(check.source), verdict, code))
        return [new_code_cell(code), expected[-1][0]]

    # A student may paste the solution over the exercise, after running it, or after a wrong answer.
    at = cells.index(exercise)
    notebook.cells[at:at] = attempt(solution, "Solved.")
    notebook.cells += attempt(solution, "Solved.")
    for hint, replacements in WRONG_ANSWERS[lesson]:
        notebook.cells += attempt(edited(solution, replacements), f"Hint: ... {hint}")
    notebook.cells += attempt(solution, "Solved.")
    environment = environment_in(str(tmp_path)) | {"CUDA_VISIBLE_DEVICES": ""}
    execute(notebook, FOLDER, environment)

    ran = {cell.id: cell for cell in notebook.cells}
    cells = [ran[cell.id] for cell in cells]
    if faults := list(false_claims(cells, CLAIMS[lesson])):
        pytest.fail("\n\n".join(faults), pytrace=False)
    assert output_of(ran[check.id]).startswith("Hint:")
    for cell, verdict, code in expected:
        assert re.match(regex(verdict), output_of(ran[cell.id])), code
    for cell in tagged(cells, "raises-exception"):
        assert "error" in [each.output_type for each in cell.outputs]
    assert not any("nbmem could not" in output_of(cell) for cell in cells if cell.cell_type == "code")


def test_every_number_in_a_lesson_is_checked():
    for lesson in LESSONS:
        cells = read(lesson).cells
        assert unchecked_numbers(cells, CLAIMS[lesson]) == [], "add a claim to tests/support/course.py"
        assert [phrase for phrase in CLAIMS[lesson] if not places_of(phrase, cells)] == []
        code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
        remarks = " ".join(re.findall(r'# .*|""".*"""|"Hint:.*', code))
        assert not re.findall(r"\d ?[KMG]iB", remarks), "state sizes in the prose, where they are checked"


def test_every_prediction_is_answered_after_its_code():
    for lesson in LESSONS:
        steps = ""
        for cell in read(lesson).cells:
            found = re.findall(r"\*\*(Predict|Answer)", cell.source)
            steps += " code" if cell.cell_type == "code" else "".join(f" {each}" for each in found)
        assert "Predict" in steps
        assert re.fullmatch(r"( code| Predict( code)+ Answer)*", steps), lesson


def test_every_exercise_has_wrong_answers_to_reject():
    assert all(len(WRONG_ANSWERS[lesson]) >= 2 for lesson in LESSONS)


def test_every_kind_of_wrong_number_is_noticed():
    def shows(text):
        return new_code_cell(outputs=[new_output("stream", text=text)])

    def faults(prose):
        cells = [shows("kept 9 MiB"), shows("kept 8.0 MiB, peak 16 MiB"), new_markdown_cell(prose)]
        claims = {"keeps {}": above("kept {}"), "keeps more than {}": above("kept {}")}
        return len(unchecked_numbers(cells, claims)), len(list(false_claims(cells, claims)))

    assert faults("It keeps 8 MiB.") == faults("It keeps more than 4 MiB.") == (0, 0)
    for wrong in ("9 MiB", "16 MiB", "8 KiB", "eight", "more than 8 MiB"):
        assert faults(f"It keeps {wrong}.") == (0, 1)
    for unchecked in ("Ten tensors have it.", "That is 8 MiB.", "See `Out[3]`.", "It is 2x as large."):
        assert faults(f"It keeps 8 MiB. {unchecked}") == (1, 0)
