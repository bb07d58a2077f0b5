from tachyvox.outputs import Journal


def test_a_damaged_line_costs_only_itself(tmp_path):
    journal = Journal(tmp_path / "journal")
    assert journal.entries() == []
    journal.add(case="ä")
    with journal.path.open("ab") as file:
        file.write(b'{"case": "\xff')
    journal.add(case="b")
    assert journal.entries() == [{"format_version": 1, "case": name} for name in "äb"]
