"""The doctor on Windows Python, under Wine."""

from support.windows import run_python


def test_the_doctor_finds_no_mismatch(tmp_path):
    done = run_python(tmp_path, "-m", "nbmem", "doctor")
    text = done.stdout.decode()
    assert done.returncode == 0, text
    verdicts = {line.split("  ")[0]: line.split()[-1] for line in text.splitlines() if " MiB  " in line}
    checked = ("Leak in autograd graphs", "Cleanup: given back", "Parked", "Brought back", "Peak of a cell")
    assert [verdicts[each] for each in checked] == ["ok"] * len(checked)
    assert "System: Windows" in text and "\\" not in text
